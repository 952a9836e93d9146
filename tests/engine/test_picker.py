"""The official `openai` package to two real engines, through a real Envoy and through LiteLLM."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.client.integrations.rig import LiteLlm
from tests.gateway.ext_proc.rig import Envoy, Picker
from tests.gateway.rig import bookings, user
from tests.support.processes import wait_until
from tests.support.status import status_of

pytestmark = pytest.mark.engine

GREEDY = {"temperature": 0, "max_tokens": 4}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def two_turns(fleet, chat):
    """For each of four chats: what `chat` says of each turn, and the second turn's usage."""
    topics = ["rivers", "bread", "planets", "violins"]
    chats = [user(f"{uuid.uuid4().hex} " + f"Tell me about {t}, briefly. " * 12) for t in topics]
    with ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(lambda messages: chat(messages, **GREEDY), chats))
    fleet.settle()
    for messages, (cold, first) in zip(chats, firsts, strict=True):
        reply = {"role": "assistant", "content": first.choices[0].message.content}
        warm, stream = chat([*messages, reply, *user("Go on.")], **GREEDY | USAGE)
        yield cold, warm, list(stream)[-1].usage


@pytest.mark.parametrize("mode", ["bypass", "duplex"])
def test_through_envoy(real_fleet, processes, mode):
    picker = Picker(processes, real_fleet, "--fallback-list").wait()
    envoy = Envoy(processes, real_fleet, [picker], mode).wait()
    nodes = set()
    for cold, warm, usage in two_turns(real_fleet, envoy.chat):
        nodes.add(cold["x-kvatlas-node"])
        cached = usage.prompt_tokens_details.cached_tokens
        assert warm["x-kvatlas-node"] == cold["x-kvatlas-node"]
        assert int(warm["x-kvatlas-prompt-tokens"]) == usage.prompt_tokens
        assert int(warm["x-kvatlas-cached-tokens"]) == cached >= 96
    assert len(nodes) == 2

    # No prompt of that size fits this model's context, so another field makes up the 3 MB.
    _, whole = envoy.chat("Name a colour.", user="u" * 3_000_000, **GREEDY)
    _, stream = envoy.chat("Name a colour.", user="u" * 3_000_000, stream=True, **GREEDY)
    said = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert said == whole.choices[0].message.content != ""

    wait_until(lambda: bookings(real_fleet) == 0)
    _, stream = envoy.chat("Count.", stream=True, max_tokens=1500, extra_body={"ignore_eos": True})
    next(stream), next(stream)
    assert bookings(real_fleet) == 1
    stream.close()
    wait_until(lambda: not any(n.bookings or n.running for n in real_fleet.client.nodes()))

    if mode == "bypass":
        picker.process.kill()
        with pytest.raises(openai.InternalServerError):  # the shipped file fails closed
            envoy.chat("Name a colour.", **GREEDY)


def test_through_litellm(real_fleet, processes):
    def tally():
        return status_of(real_fleet.server).pools[0].traffic.total

    litellm, before = LiteLlm(processes, real_fleet).wait(), tally()
    turns = list(two_turns(real_fleet, litellm.ask))
    for cold, warm, usage in turns:
        assert warm == cold and usage.prompt_tokens_details.cached_tokens >= 96
    assert len({cold for cold, _, _ in turns}) == 2
    wait_until(lambda: tally().reported_placements >= before.reported_placements + 4)
    assert tally().tokens.index_error == before.tokens.index_error
