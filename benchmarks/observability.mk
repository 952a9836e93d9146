.PHONY: bench-observability

bench-observability: $(VENV)/.dev
	$(BIN)/python -m benchmarks.observability
