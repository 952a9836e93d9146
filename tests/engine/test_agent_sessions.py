"""Sessions like Claude Code's and Codex's, on real engines as they run in production.

They have no development mode and no render routes, and their template wants its system message
first. So kvatlas has to fold each request as that engine does.
"""

import contextlib
import shutil

import pytest

from kvatlas_core.keys import GRAIN
from tests.engine.conftest import RealFleet
from tests.engine.engines import Sglang, Vllm, model_folder
from tests.engine.test_text import gateway_with_keys, stream
from tests.support.agent_sessions import SYSTEM_FIRST, claude_code, codex
from tests.support.engines import fetch
from tests.support.processes import Processes

pytestmark = pytest.mark.engine

TURNS = 9


def start_vllm(processes, template):
    flags = f"""
        --chat-template {template} --enable-auto-tool-choice --tool-call-parser hermes
        --num-gpu-blocks-override 320
    """
    return Vllm(processes, *flags.split(), env={"VLLM_SERVER_DEV_MODE": "0"})


def start_sglang(processes, template):
    flags = f"""
        --chat-template {template} --tool-call-parser qwen --reasoning-parser qwen3
        --max-total-tokens 10240 --context-length 2048
    """
    return Sglang(processes, *flags.split())


@pytest.fixture(scope="module", params=[start_vllm, start_sglang], ids=["vllm", "sglang"])
def fleet(request, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("agents")) as processes, contextlib.ExitStack() as stack:
        tokenizer = processes.folder / "tokenizer"
        shutil.copytree(model_folder(), tokenizer, ignore=lambda *_: ["model.safetensors"])
        (template := tokenizer / "chat_template.jinja").write_text(SYSTEM_FIRST)
        engines = [stack.enter_context(request.param(processes, template)) for _ in range(2)]
        started = RealFleet(processes, engines)
        started.processes, started.tokenizer = processes, tokenizer
        assert fetch(f"{engines[0].url}/v1/messages/render", {})[0] in (403, 404)
        yield started
        assert not processes.tracebacks()


@pytest.fixture(params=["asking", "tokenizer"])
def gateway(request, fleet):
    yield from gateway_with_keys(fleet, request.param)


@pytest.mark.parametrize("agent", [claude_code, codex])
def test_predictions_equal_the_engines_counts_through_two_whole_sessions(fleet, gateway, agent):
    nodes = {"Fix the parser.": [], "Add a flag for dry runs.": []}
    for turns in zip(*(agent(task, TURNS) for task in nodes), strict=True):
        for task, (route, body) in zip(nodes, turns, strict=True):
            if agent is codex and isinstance(fleet.engines[0], Vllm):  # 0.32 refuses a grammar
                body["tools"][1]["format"] = {"type": "text"}
            fleet.settle()
            (prompt, predicted), (ran, cached), node = stream(gateway, route, body)
            # SGLang's pages are single tokens, and kvatlas counts in whole grains.
            assert (prompt, predicted) == (ran, cached // GRAIN * GRAIN), len(nodes[task])
            assert cached >= 128 or not nodes[task]
            nodes[task].append(node)
    assert [len(set(visited)) for visited in nodes.values()] == [1, 1]
