DYNAMO := ai-dynamo-runtime==1.6.1
DYNAMO_PYTHON ?= .venv-dynamo/bin/python

.PHONY: bench bench-growth

# TRACE names a Mooncake trace. BENCH_FLAGS takes, for example, --only ingest --runs 5.
bench: $(VENV)/.dev $(if $(filter file,$(origin DYNAMO_PYTHON)),.venv-dynamo/.installed)
	$(BIN)/python -m benchmarks.versus $(DYNAMO_PYTHON) $(if $(TRACE),--trace '$(TRACE)') $(BENCH_FLAGS)

bench-growth: $(VENV)/.dev
	$(BIN)/python -m benchmarks.growth $(BENCH_FLAGS)

.venv-dynamo/.installed:
	$(PYTHON) -m venv .venv-dynamo
	.venv-dynamo/bin/pip install --quiet $(DYNAMO)
	touch $@
