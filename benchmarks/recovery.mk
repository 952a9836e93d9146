.PHONY: bench-recovery

bench-recovery: $(VENV)/.dev
	$(BIN)/python -m benchmarks.recovery
