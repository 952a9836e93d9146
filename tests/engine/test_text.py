"""Text requests of every API through the gateway, to a real vLLM and a real SGLang."""

import json
import random
import re
import shutil
import struct
import uuid
from pathlib import Path

import anthropic
import openai
import pytest

from kvatlas.text import PromptReader, Tokenizer
from kvatlas_core.keys import GRAIN
from tests.engine.conftest import RealFleet
from tests.engine.engines import MODEL, Sglang, Vllm, model_folder
from tests.gateway.rig import Caller
from tests.support.engines import fetch
from tests.support.processes import Processes, free_address
from tests.support.text_requests import CASES, CHAT, MESSAGES, SYSTEM

pytestmark = pytest.mark.engine

KEY, OTHER_KEY = "sk-for-the-engine-tests", "sk-of-the-other-tenant"
TEMPLATE = Path(__file__).parents[1] / "support/chat_template.jinja"


def write_adapter(folder):
    """Random weights of rank 8 on each layer's q, k and v, in the safetensors format."""
    chance, index, data = random.Random(1), {}, b""
    for layer in range(30):
        for name, width in {"q_proj": 576, "k_proj": 192, "v_proj": 192}.items():
            for side, shape in {"A": (8, 576), "B": (width, 8)}.items():
                count = shape[0] * shape[1]
                values = struct.pack(f"<{count}f", *(chance.gauss(0, 0.2) for _ in range(count)))
                key = f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{side}.weight"
                span = [len(data), len(data) + len(values)]
                index[key] = {"dtype": "F32", "shape": shape, "data_offsets": span}
                data += values
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + data
    )
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "base_model_name_or_path": MODEL}
    config["target_modules"] = ["q_proj", "k_proj", "v_proj"]
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def start_vllm(processes, adapter):
    flags = f"""
        --chat-template {TEMPLATE} --enable-auto-tool-choice --tool-call-parser hermes
        --enable-scale-out --num-gpu-blocks-override 320 --enable-lora --lora-modules poet={adapter}
    """
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "TORCHDYNAMO_DISABLE": "1"}
    return Vllm(processes, *flags.split(), env=env)


def start_sglang(processes, adapter):
    flags = f"""
        --chat-template {TEMPLATE} --tool-call-parser qwen --reasoning-parser qwen3
        --grammar-backend xgrammar --max-total-tokens 10240 --enable-response-store
        --enable-lora --lora-backend torch_native --lora-paths poet={adapter}
        --max-loras-per-batch 2
    """
    return Sglang(
        processes, *flags.split(), env={"PYTHONPATH": str(Path(__file__).parent / "unpinned")}
    )


@pytest.fixture(scope="module", params=[start_vllm, start_sglang], ids=["vllm", "sglang"])
def fleet(request, tmp_path_factory):
    with (
        Processes(tmp_path_factory.mktemp("text")) as processes,
        request.param(processes, write_adapter(processes.folder / "poet")) as engine,
    ):
        started = RealFleet(processes, [engine])
        started.processes, started.tokenizer = processes, processes.folder / "tokenizer"
        shutil.copytree(model_folder(), started.tokenizer, ignore=lambda *_: ["model.safetensors"])
        shutil.copy(TEMPLATE, started.tokenizer)
        yield started
        assert not processes.tracebacks()


def gateway_with_keys(fleet, tokenizing, *more_flags):
    caller, keys = Caller(free_address(), fleet.model), fleet.processes.folder / "keys"
    keys.write_text(f"{uuid.uuid4().hex} {KEY}\nother {OTHER_KEY}\n")  # a new tenant is cold
    flags = ["--server", fleet.server.address, "--listen", caller.address, "--api-keys-file", keys]
    env = {}
    if tokenizing == "tokenizer":
        flags += ["--tokenizer", fleet.tokenizer]
    else:  # as without the `text` extra
        (hiding := fleet.processes.folder / "hiding").mkdir(exist_ok=True)
        (hiding / "tokenizers.py").write_text("raise ImportError(name='tokenizers')")
        env["PYTHONPATH"] = str(hiding)
    flags += ["--http", http := free_address(), *more_flags]
    caller.metrics_url = f"http://{http}/metrics"
    process = fleet.processes.kvatlas("gateway", *flags, env=env)
    caller.wait_until_ready()
    caller.openai = caller.openai.with_options(api_key=KEY)
    yield caller
    process.stop()
    assert "WARNING" not in process.log, process.log


@pytest.fixture(scope="module", params=["asking", "tokenizer"])
def gateway(request, fleet):
    yield from gateway_with_keys(fleet, request.param)


@pytest.fixture(scope="module", params=["the engine's ids", "our own ids"])
def gateway_sending_ids(request, fleet):
    if request.param == "our own ids":
        yield from gateway_with_keys(fleet, "tokenizer", "--send-own-ids")
    else:
        yield from gateway_with_keys(fleet, "asking")


def greedy_answer(url, route, body):
    """Without the ids that an engine makes up for tool calls."""
    status, text = fetch(url + route, body, {"Authorization": f"Bearer {KEY}"})
    assert status == 200, text
    reply = json.loads(re.sub(r'"id": ?"[^"]*"', '"id": ""', text))
    return reply["choices"] if route == CHAT else (reply["content"], reply["stop_reason"])


@pytest.mark.parametrize(
    "case", ["plain", "tools", "choice named", "reasoning", "no thinking", "messages with tools"]
)
def test_a_greedy_answer_is_the_same_with_and_without_ids(fleet, gateway_sending_ids, case):
    gateway, (engine,), (route, body) = gateway_sending_ids, fleet.engines, CASES[case]
    body = body | {"model": MODEL, "temperature": 0, "max_tokens": 16}
    for _ in range(2):
        greedy_answer(gateway.url, route, body | {"max_tokens": 1})
    before = gateway.metric("pretokenized_total")
    assert greedy_answer(gateway.url, route, body) == greedy_answer(engine.url, route, body)
    takes_ids = route == CHAT or fleet.status_of(engine).engine == "vllm"
    assert gateway.metric("pretokenized_total") == before + takes_ids


def stream(gateway, route, body):
    """A stream's predicted and counted tokens, as (prompt, cached) each, and its node."""
    request = {"model": gateway.model, "stream": True} | body
    if route == CHAT:
        events = gateway.openai.chat.completions.create(
            **request, stream_options={"include_usage": True}
        )
        usage = list(events)[-1].usage
        details = usage.prompt_tokens_details
        counted = usage.prompt_tokens, details.cached_tokens if details else 0
    elif route == MESSAGES:
        events = gateway.anthropic(KEY).messages.create(**request)
        usages = [
            e.message.usage if e.type == "message_start" else getattr(e, "usage", None)
            for e in events
        ]
        usage = [each for each in usages if each and each.input_tokens is not None][-1]
        cached = usage.cache_read_input_tokens or 0
        counted = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0), cached
    else:
        events = gateway.openai.responses.create(**request)
        usage = list(events)[-1].response.usage
        counted = usage.input_tokens, usage.input_tokens_details.cached_tokens
    headers = events.response.headers
    predicted = tuple(int(headers[f"x-kvatlas-{n}-tokens"]) for n in ("prompt", "cached"))
    return predicted, counted, headers["x-kvatlas-node"]


@pytest.mark.parametrize("case", CASES)
def test_predictions_equal_the_engines_counts(fleet, gateway, case):
    for _ in ("new", "again"):
        fleet.settle()
        (prompt, predicted), (ran, cached), _ = stream(gateway, *CASES[case])
        # SGLang's pages are single tokens, and kvatlas counts in whole grains.
        assert (prompt, predicted) == (ran, cached // GRAIN * GRAIN)
    assert ran - 32 <= cached < ran
    assert (
        gateway.metric("token_mismatches_total") == gateway.metric("tokenize_failures_total") == 0
    )


@pytest.mark.parametrize("case", CASES)
async def test_every_way_to_a_prompt_gives_the_same_ids(fleet, case):
    """In process, from vLLM's render routes, and from /tokenize alone."""
    (engine,), (route, body) = fleet.engines, CASES[case]
    kind = fleet.status_of(engine).engine
    ours = list(Tokenizer(fleet.tokenizer).encode(route, body, engine=kind))
    for hidden in ("/render", "/tokenize") if kind == "vllm" else ("/render",):

        async def ask(path, request, hidden=hidden):
            if path.endswith(hidden):
                return 404, None
            status, text = fetch(engine.url + path, request | {"model": MODEL})
            assert status == 200, text
            return status, json.loads(text)

        prompt = await PromptReader().read(route, body, ask, engine=kind)
        assert list(prompt.tokens) == ours


def test_the_adapter_answers_under_either_spelling(gateway):
    def says(model):
        reply = gateway.chat("Name a colour.", KEY, model=model, temperature=0, max_tokens=4)[1]
        return reply.choices[0].message.to_dict()

    assert says("poet") == says(f"{MODEL}:poet") != says(MODEL)


def test_whole_messages_are_salted_and_can_be_counted(gateway):
    request = {"model": MODEL, "messages": [{"role": "user", "content": uuid.uuid4().hex + SYSTEM}]}
    count = gateway.anthropic(KEY).messages.count_tokens(**request).input_tokens
    cached = []
    for client in map(gateway.anthropic, (KEY, OTHER_KEY, KEY)):
        usage = client.messages.create(**request, max_tokens=2).usage
        cached.append(usage.cache_read_input_tokens or 0)
        assert usage.input_tokens + cached[-1] + (usage.cache_creation_input_tokens or 0) == count
    assert cached[1] < 16 < cached[2]
    with pytest.raises(anthropic.BadRequestError):
        gateway.anthropic(KEY).messages.create(**request, max_tokens=2, tools=[{"name": 1}])


def test_a_stored_response_is_found_again_by_its_tenant_only(gateway):
    responses = gateway.openai.responses
    first = responses.create(model=MODEL, input="Say hello.", max_output_tokens=4)
    second = responses.create(
        model=MODEL, input="Again.", previous_response_id=first.id, max_output_tokens=4
    )
    assert second.usage.input_tokens > first.usage.input_tokens
    assert responses.retrieve(first.id).id == first.id
    with pytest.raises(openai.NotFoundError):
        gateway.openai.with_options(api_key=OTHER_KEY).responses.retrieve(first.id)
