EMBEDDINGS_VENV := .venv-embeddings

.PHONY: bench-gateway bench-semantic

bench-gateway: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gateway

bench-semantic: $(VENV)/.dev $(EMBEDDINGS_VENV)/.installed
	$(BIN)/python -m benchmarks.semantic $(EMBEDDINGS_VENV)/bin/python

$(EMBEDDINGS_VENV)/.installed:
	$(PYTHON) -m venv $(EMBEDDINGS_VENV)
	$(EMBEDDINGS_VENV)/bin/pip install --quiet --no-compile huggingface-hub onnxruntime 'tokenizers<1'
	touch $@
