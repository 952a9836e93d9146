# One image for server, agent, gateway and picker. From the root of the repository:
#
#     docker build -f deploy/Dockerfile -t IMAGE .

# The full image has the C compiler that the kernels need.
FROM python:3.11-bookworm AS build
# "text" is for the routers' --tokenizer. "text,semantic" adds the gateway's semantic cache.
ARG EXTRAS="text"
WORKDIR /src
COPY . .
RUN python -m venv /opt/kvatlas
RUN /opt/kvatlas/bin/pip install --no-cache-dir -c constraints.txt ".${EXTRAS:+[$EXTRAS]}"
RUN /opt/kvatlas/bin/pip uninstall --yes pip

FROM python:3.11-slim-bookworm
# A new named volume takes the owner of the directory that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /var/lib/kvatlas --shell /usr/sbin/nologin kvatlas \
    && install -d -o kvatlas -g kvatlas -m 0700 /var/lib/kvatlas
COPY --from=build /opt/kvatlas /opt/kvatlas
ENV PATH=/opt/kvatlas/bin:$PATH
# Numeric, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENTRYPOINT ["kvatlas"]
CMD ["--help"]
