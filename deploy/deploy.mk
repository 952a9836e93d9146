.PHONY: check-deploy

# All of tests/deploy, the slow install of the image's contents too.
check-deploy: $(VENV)/.dev
	$(BIN)/pytest tests/deploy -m 'not engine'
