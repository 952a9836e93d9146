# Tests through real LiteLLM and verl, each in an environment of its own. Set LITELLM_PYTHON or
# VERL_PYTHON to use one of yours; it must be the same Python version as ours.
LITELLM := litellm[proxy]==1.108.22
LITELLM_RUN := $(or $(LITELLM_PYTHON),.venv-litellm/bin/python)
LITELLM_READY := $(if $(LITELLM_PYTHON),,.venv-litellm/.installed)
# The newest SDK. Its proxy needs a package that not every index has.
LITELLM_SDK := litellm==1.115.1
VERL := verl==0.9.1
# What verl imports on the way to its router and its client. The rest is for training on GPUs.
VERL_NEEDS := cachetools codetiming fastapi hydra-core orjson packaging pandas pillow pydantic \
	ray tensordict torchdata transformers uvicorn
VERL_TORCH := torch==2.13.0+cpu

.PHONY: test-integrations

test-integrations: $(VENV)/.dev $(LITELLM_READY) .venv-litellm-sdk/.installed $(if $(VERL_PYTHON),,.venv-verl/.installed)
	LITELLM_PYTHON="$(LITELLM_RUN)" VERL_PYTHON="$(or $(VERL_PYTHON),.venv-verl/bin/python)" \
		LITELLM_SDK_PYTHON=.venv-litellm-sdk/bin/python $(BIN)/pytest tests/client/integrations $(PYTEST_FLAGS)

test-engine: $(LITELLM_READY)
test-engine: export LITELLM_PYTHON := $(LITELLM_RUN)

.venv-litellm/.installed: PACKAGE := $(LITELLM)
.venv-litellm-sdk/.installed: PACKAGE := $(LITELLM_SDK)
.venv-litellm/.installed .venv-litellm-sdk/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python -r $< '$(PACKAGE)'
	touch $@

.venv-verl/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile uv $(VERL)
	$(@D)/bin/pip install --quiet --no-deps --no-compile $(VERL_TORCH) 2>/dev/null \
		|| $(@D)/bin/uv pip install --python $(@D)/bin/python --no-deps --torch-backend cpu $(VERL_TORCH)
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python -r $< $(VERL_TORCH) $(VERL_NEEDS)
	touch $@
