.PHONY: bench-failover bench-scaling bench-churn

# The first two need etcd on the PATH.
bench-failover: $(VENV)/.dev
	$(BIN)/python -m benchmarks.failover

bench-scaling: $(VENV)/.dev
	$(BIN)/python -m benchmarks.scaling

bench-churn: $(VENV)/.dev
	$(BIN)/python -m benchmarks.churn
