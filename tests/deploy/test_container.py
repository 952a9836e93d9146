"""The image, built by buildah from the Dockerfile, serves a request. It needs root."""

import os
import re
import shlex

import pytest

from tests.deploy.programs import CHECKOUT, DEPLOY, output, tool
from tests.gateway.rig import Caller
from tests.support.engines import SimulatedEngine
from tests.support.processes import free_address

pytestmark = [pytest.mark.image, pytest.mark.timeout(2400)]
BASES = re.findall(r"^FROM (\S+)", (DEPLOY / "Dockerfile").read_text(), re.M)


def make_stand_ins(buildah, folder):
    """Debian with its own Python, for a machine that reaches no image registry."""
    root, (full, slim) = folder / "debian", BASES
    packages = "--include=python3,python3-venv,ca-certificates"
    output(tool("debootstrap"), "--variant=minbase", packages, "bookworm", root)
    (root / "usr/local/bin/python").symlink_to("/usr/bin/python3")
    container = output(*buildah, "from", "scratch").strip()
    output(*buildah, "add", container, root, "/")
    output(*buildah, "commit", container, f"docker.io/library/{slim}")
    install = "apt-get update && apt-get install -y --no-install-recommends gcc python3-dev"
    output(*buildah, "run", "--isolation=chroot", container, "sh", "-c", install)
    output(*buildah, "commit", "--rm", container, f"docker.io/library/{full}")


def test_the_image_serves_a_request_as_its_own_user(processes):
    store = processes.folder / "containers"
    buildah = [tool("buildah"), "--storage-driver=vfs", f"--root={store}", f"--runroot={store}-run"]
    if os.environ.get("STAND_IN_BASES"):
        make_stand_ins(buildah, processes.folder)
    flags = ["--isolation=chroot", *shlex.split(os.environ.get("BUILD_FLAGS", ""))]
    output(*buildah, "build", *flags, "-f", DEPLOY / "Dockerfile", "-t", "kvatlas", CHECKOUT)
    inside = [*buildah, "run", "--isolation=chroot", output(*buildah, "from", "kvatlas").strip()]
    assert output(*inside, "id", "-u") == "10001\n"
    output(*inside, "python", "-c", "import tokenizers, kvatlas_agent.discovery.kubernetes")

    with SimulatedEngine() as engine:
        caller = Caller(free_address())
        processes.program(
            *inside, "kvatlas", "gateway", "--engine-url", engine.url, "--listen", caller.address
        )
        caller.wait_until_ready()
        assert caller.chat("Hello")[1].usage.completion_tokens == 16
