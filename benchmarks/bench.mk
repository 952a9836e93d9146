DYNAMO := ai-dynamo-runtime==1.6.1
DYNAMO_PYTHON ?= .venv-dynamo/bin/python

.PHONY: bench bench-growth bench-placement bench-admission bench-observability bench-recovery \
	bench-failover bench-scaling bench-churn bench-gateway bench-text bench-chunks bench-semantic \
	bench-neighbours bench-routers bench-demand bench-keeping bench-diagnosis bench-discovery

# TRACE names a Mooncake trace. BENCH_FLAGS takes, for example, --only ingest --runs 5.
bench: $(VENV)/.dev $(if $(filter file,$(origin DYNAMO_PYTHON)),.venv-dynamo/.installed)
	$(BIN)/python -m benchmarks.versus $(DYNAMO_PYTHON) $(if $(TRACE),--trace '$(TRACE)') $(BENCH_FLAGS)

bench-growth: $(VENV)/.dev
	$(BIN)/python -m benchmarks.growth $(BENCH_FLAGS)

# This and the next take [MOONCAKE=conversation_trace.jsonl] [CODING=sessions.jsonl.xz].
TRACES = $(if $(MOONCAKE),--mooncake $(MOONCAKE)) $(if $(CODING),--coding $(CODING))

bench-placement: $(VENV)/.dev
	$(BIN)/python -m benchmarks.placement $(TRACES) $(BENCH_FLAGS)

# Its last part needs etcd on the PATH.
bench-admission: $(VENV)/.dev
	$(BIN)/python -m benchmarks.admission.simulated $(TRACES) $(BENCH_FLAGS)
	$(BIN)/python -m benchmarks.admission.release
	$(BIN)/python -m benchmarks.admission.processes

bench-observability: $(VENV)/.dev
	$(BIN)/python -m benchmarks.observability

bench-recovery: $(VENV)/.dev
	$(BIN)/python -m benchmarks.recovery

.PHONY: bench-overload bench-history bench-certificates
bench-overload bench-history bench-certificates: bench-%: $(VENV)/.dev
	$(BIN)/python -m benchmarks.faults.$* $(BENCH_FLAGS)

# This and the next need etcd on the PATH.
bench-failover: $(VENV)/.dev
	$(BIN)/python -m benchmarks.cluster.failover

bench-scaling: $(VENV)/.dev
	$(BIN)/python -m benchmarks.cluster.scaling

bench-churn: $(VENV)/.dev
	$(BIN)/python -m benchmarks.cluster.churn

bench-gateway: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gateway.routing

bench-neighbours: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gateway.neighbours $(BENCH_FLAGS)

# All of it takes hours. BENCH_FLAGS takes, for example, --workloads agents --replies streamed.
bench-routers: $(VENV)/.dev .venv-routers/.installed $(if $(VLLM_PYTHON),,.venv-vllm/.installed)
	VLLM_PYTHON="$(VLLM_RUN)" $(BIN)/python -m benchmarks.routers .venv-routers/bin $(BENCH_FLAGS)

bench-demand: $(VENV)/.dev $(if $(VLLM_PYTHON),,.venv-vllm/.installed)
	VLLM_PYTHON="$(VLLM_RUN)" $(BIN)/python -m benchmarks.routers.demand $(BENCH_FLAGS)

bench-keeping: $(VENV)/.dev $(if $(VLLM_PYTHON),,.venv-vllm/.installed)
	VLLM_PYTHON="$(VLLM_RUN)" $(BIN)/python -m benchmarks.routers.keeping $(BENCH_FLAGS)

.PHONY: bench-audit bench-tokenizing
bench-audit: $(VENV)/.dev .venv-routers/.installed $(if $(VLLM_PYTHON),,.venv-vllm/.installed)
	VLLM_PYTHON="$(VLLM_RUN)" $(BIN)/python -m benchmarks.routers.audit .venv-routers/bin $(BENCH_FLAGS)

bench-tokenizing: $(VENV)/.dev $(if $(VLLM_PYTHON),,.venv-vllm/.installed)
	VLLM_PYTHON="$(VLLM_RUN)" $(BIN)/python -m benchmarks.routers.tokenizing

bench-discovery: $(VENV)/.dev
	$(BIN)/python -m benchmarks.discovery $(BENCH_FLAGS)

.PHONY: bench-tenants bench-peers
bench-tenants bench-peers: bench-%: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gateway.$* $(BENCH_FLAGS)

bench-diagnosis: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gateway.diagnosis $(BENCH_FLAGS)

bench-text: $(VENV)/.dev .venv-routers/.installed
	$(BIN)/python -m benchmarks.gateway.text .venv-routers/bin --engine-packages .venv-routers/engine

bench-chunks: $(VENV)/.dev .venv-routers/.installed
	$(BIN)/python -m benchmarks.gateway.chunks .venv-routers/bin

# The engines get the `tokenizers` that vLLM 0.32 has.
.venv-routers/.installed:
	$(PYTHON) -m venv .venv-routers
	.venv-routers/bin/pip install --quiet --no-compile vllm-router==0.1.17 smg==1.13.0
	.venv-routers/bin/pip install --quiet --no-deps --target .venv-routers/engine tokenizers==0.23.3
	touch $@

# The models run in vLLM's environment, since that has torch and transformers.
bench-semantic: $(VENV)/.dev $(if $(VLLM_PYTHON),,.venv-vllm/.installed)
	$(BIN)/python -m benchmarks.gateway.semantic "$(VLLM_RUN)" $(BENCH_FLAGS)

.venv-dynamo/.installed:
	$(PYTHON) -m venv .venv-dynamo
	.venv-dynamo/bin/pip install --quiet $(DYNAMO)
	touch $@
