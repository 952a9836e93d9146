.PHONY: bench-picker bench-sizing

bench-picker: $(VENV)/.dev
	$(BIN)/python -m benchmarks.picker

bench-sizing: $(VENV)/.dev
	$(BIN)/python -m benchmarks.picker.sizing
