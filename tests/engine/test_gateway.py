"""The official `openai` package, through the gateway, to two real engines."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.gateway.rig import Caller, user
from tests.support.processes import free_address

pytestmark = pytest.mark.engine

KEY = "sk-for-the-engine-tests"
GREEDY = {"key": KEY, "temperature": 0, "max_tokens": 6}
TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}


@pytest.fixture
def gateway(real_fleet, processes):
    caller = Caller(free_address(), real_fleet.model)
    keys = processes.folder / "keys"
    keys.write_text(f"{uuid.uuid4().hex} {KEY}\n")  # a new tenant, so a new salt
    flags = ["--server", real_fleet.server.address, "--listen", caller.address]
    flags += ["--http", http := free_address()]
    caller.metrics_url = f"http://{http}/metrics"
    gateway = processes.kvatlas("gateway", *flags, "--api-keys-file", keys, "--exact-cache")
    caller.wait_until_ready()
    yield caller
    gateway.stop()  # so that its last booking does not outlive it


def test_second_turns_land_on_the_warm_engine(real_fleet, gateway):
    topics = ["rivers", "bread", "planets", "violins"]
    chats = [user(f"Tell me about {topic}, and keep it short. " * 10) for topic in topics]
    extras = [
        {},
        {},
        {"extra_body": {"cache_salt": "a/b"}},
        {"tools": [TOOL], "tool_choice": "none"},
    ]
    with ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(lambda m, e: gateway.chat(m, **GREEDY, **e), chats, extras))
    assert len({headers["x-kvatlas-node"] for headers, _ in firsts}) == 2
    real_fleet.settle()

    for messages, extra, (cold, first) in zip(chats, extras, firsts, strict=True):
        reply = {"role": "assistant", "content": first.choices[0].message.content}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        warm, stream = gateway.chat(
            [*messages, reply, *user("Go on.")], **GREEDY | streaming | extra
        )
        usage = list(stream)[-1].usage
        cached = usage.prompt_tokens_details.cached_tokens
        assert warm["x-kvatlas-node"] == cold["x-kvatlas-node"]
        assert int(warm["x-kvatlas-prompt-tokens"]) == usage.prompt_tokens
        assert int(warm["x-kvatlas-cached-tokens"]) == cached >= 96


def test_a_real_stream_is_stored_and_equals_the_engines_whole_answer(gateway):
    chunks = list(gateway.chat("Name a colour.", stream=True, **GREEDY)[1])
    headers, stored = gateway.chat("Name a colour.", **GREEDY)
    _, fresh = gateway.chat("Name a colour.", headers={"Cache-Control": "no-store"}, **GREEDY)

    assert headers["x-kvatlas-cache"] == "exact"
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == stored.choices[0].message.content == fresh.choices[0].message.content
    assert stored.usage.total_tokens == fresh.usage.total_tokens


@pytest.mark.filterwarnings("ignore:deprecated")  # the route is, in the `openai` package
def test_text_completions_and_the_engines_errors(real_fleet, gateway):
    client = gateway.openai.with_options(api_key=KEY)
    request = {"model": real_fleet.model, "prompt": "One, two, three,", "temperature": 0}
    stream = client.completions.create(**request, max_tokens=4, stream=True)
    streamed = "".join(chunk.choices[0].text for chunk in stream)
    assert streamed == client.completions.create(**request, max_tokens=4).choices[0].text != ""
    with pytest.raises(openai.BadRequestError, match="2048"):
        client.completions.create(**request, max_tokens=5000)
    assert gateway.metric("tokenize_failures_total") == gateway.metric("retries_total") == 0
