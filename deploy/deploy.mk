.PHONY: check-deploy check-image

# All of tests/deploy, the slow install of the image's contents too. CRDS names a folder
# with the CustomResourceDefinitions of InferencePool, HTTPRoute and ScaledObject, as YAML or JSON.
check-deploy: $(VENV)/.dev
	CRDS='$(CRDS)' $(BIN)/pytest tests/deploy -m 'not engine and not image'

# Builds the image with buildah, as root, and serves a request from it. BUILD_FLAGS go to `buildah
# build`. With STAND_IN_BASES=1, debootstrap makes the base images, so no registry is needed.
check-image: $(VENV)/.dev
	$(BIN)/pytest tests/deploy -m image
