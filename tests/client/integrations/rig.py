"""Other routers, each in an environment of its own. integrations.mk makes those."""

import json
import os
from pathlib import Path

import pytest

from tests.gateway.rig import Caller
from tests.support.engines import fetch
from tests.support.processes import free_address, wait_until

CHECKOUT = Path(__file__).parents[3]
# Those environments have our dependencies, and take kvatlas itself from this checkout.
PATH = os.pathsep.join(
    str(CHECKOUT / folder)
    for folder in ("core", "proto", "engines", "client", "routing", "serving", "node_agent", "cli")
)
KEY = "sk-for-the-litellm-tests"


def python_of(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is unset: `make test-integrations`")


class LiteLlm(Caller):
    """LiteLLM's proxy, with a deployment of the model `chat` for each engine."""

    def __init__(self, processes, fleet):
        super().__init__(free_address(), "chat")
        deployments = [
            {"model": f"hosted_vllm/{fleet.model}", "api_base": f"{engine.url}/v1"}
            for engine in fleet.engines
        ]
        config = {
            "model_list": [{"model_name": "chat", "litellm_params": each} for each in deployments],
            "litellm_settings": {"callbacks": ["kvatlas.integrations.litellm.callback"]},
            "general_settings": {"master_key": KEY},
        }
        (path := processes.folder / "litellm.yaml").write_text(json.dumps(config))
        env = {
            "PYTHONPATH": PATH,
            "KVATLAS_SERVER": fleet.server.address,
            "LITELLM_LOCAL_MODEL_COST_MAP": "true",  # or else it downloads one
        }
        command = Path(python_of("LITELLM_PYTHON")).with_name("litellm")
        host, port = self.address.split(":")
        flags = ["--config", path, "--host", host, "--port", port]
        self.process = processes.program(command, *flags, env=env)

    def wait(self):
        def is_up():
            assert self.process.popen.poll() is None, self.process.log[-4000:]
            return fetch(f"{self.url}/health/liveliness")[0] == 200

        wait_until(is_up, 300, OSError)
        return self

    def ask(self, messages, **fields):
        """The URL of the engine that answered, and the completion or the stream."""
        headers, answer = self.chat(messages, KEY, **fields)
        return headers["x-litellm-model-api-base"].partition("/v1")[0], answer
