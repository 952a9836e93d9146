# make bench-placement [MOONCAKE=conversation_trace.jsonl] [CODING=sessions.jsonl.xz]
.PHONY: bench-placement

bench-placement: $(VENV)/.dev
	$(BIN)/python -m benchmarks.placement --plot docs/images/placement.png \
		$(if $(MOONCAKE),--mooncake $(MOONCAKE)) $(if $(CODING),--coding $(CODING))
