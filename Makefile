# Every target sets up what it needs. Only Python 3.11+ and a C compiler must be there.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
KERNELS := $(shell find */kvatlas_* -name "*.pyx" -o -name "*.pxd")

# Targets skip mypyc, so that a first run is short and an edit takes effect at once. With COMPILED=1
# they use the build that users install. Benchmarks always do.
override COMPILED := $(if $(filter-out 0,$(COMPILED))$(filter bench%,$(MAKECMDGOALS)),1)
export COMPILED
INSTALL := KVATLAS_INTERPRETED=$(if $(COMPILED),,1) \
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e

# Both builds are made in place, so going from one to the other takes a new install.
BUILT := $(shell find */kvatlas_* -name "*.so")
HIDDEN_SOURCES := $(wildcard $(addsuffix .py,$(basename $(basename $(BUILT)))))
BUILD_INPUTS := pyproject.toml constraints.txt setup.py $(KERNELS)
ifeq ($(COMPILED),1)
BUILD_INPUTS += compiled.txt $(wildcard $(shell cat compiled.txt)) $(if $(HIDDEN_SOURCES),,reinstall)
else
BUILD_INPUTS += $(if $(HIDDEN_SOURCES),reinstall)
endif

# Stubs refuse a runtime older than their generator, so it is the oldest that we support.
GENERATOR := grpcio-tools==1.66.2
PROTOC = .venv-proto/bin/python -m grpc_tools.protoc -I proto proto/kvatlas_proto/v1/*.proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1)

# Tests start hundreds of processes, each of which would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint proto check-proto docs typescript-router wheels clean reinstall

demo: $(VENV)/.installed
	$(BIN)/kvatlas demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist loadfile $(PYTEST_FLAGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow $(PYTEST_FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: .venv-proto/.installed
	$(call PROTOC,proto)

check-proto: .venv-proto/.installed
	rm -rf build/stubs && mkdir -p build/stubs
	$(call PROTOC,build/stubs)
	diff -r -x '*.proto' -x __init__.py -x __pycache__ build/stubs/kvatlas_proto/v1 proto/kvatlas_proto/v1

docs: $(VENV)/.dev
	$(BIN)/python -m docs.reference.generate
	$(BIN)/python -m benchmarks.routers.plot

# It needs Node.js 20 or later. Once it is built, `make test` runs it too.
typescript-router:
	cd examples/typescript-router && npm install --no-audit --no-fund && npm run build

# They fit any Linux whose C library is as new as the one that their name gives.
wheels: $(VENV)/.wheel-tools
	rm -rf build/wheels
	env -u KVATLAS_INTERPRETED $(BIN)/python -m build --outdir build/wheels
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheels/*.whl

clean:
	rm -rf .venv* build dist
	find */kvatlas_* \( -name "*.so" -o -name "*.c" \) -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.wheel-tools: constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt auditwheel build patchelf
	touch $@

.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet $(GENERATOR)
	touch $@

include $(wildcard benchmarks/*.mk deploy/*.mk tests/*/*.mk)
