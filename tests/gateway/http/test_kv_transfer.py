"""Pools of prefill and decode nodes, in each engine's protocol. The engines are simulated."""

import contextlib
import http.client
import json

import openai
import pytest

from tests.gateway.rig import bookings, failing, new_text, seen_by, user
from tests.support.engines import Fleet, fetch
from tests.support.processes import Processes, wait_until

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def fleet(request, tmp_path_factory):
    with (
        Processes(tmp_path_factory.mktemp("fleet")) as processes,
        Fleet(processes, 0, dialect=request.param, decode_s_per_token=0.001) as started,
    ):
        for role, ranks in [("prefill", 2), ("prefill", 1), ("decode", 1), ("decode", 1)]:
            started.start_engine(agent_flags=["--role", role], role=role, ranks=ranks)
        started.settle()
        started.prefillers, started.decoders = started.engines[:2], started.engines[2:]
        yield started


def handed_over(fleet):
    return sum(engine.kv_transfers.received for engine in fleet.decoders)


def is_clean(fleet):
    waiting = any(engine.in_flight or engine.kv_transfers.rooms for engine in fleet.engines)
    return not waiting and bookings(fleet) == 0


def test_the_prefill_node_is_chosen_by_its_cache_and_the_decode_node_answers(fleet, gateway):
    before = handed_over(fleet)
    for _ in range(4):
        text = new_text()
        cold, whole = gateway.chat(text, temperature=0, max_completion_tokens=12)
        fleet.settle()
        warm, stream = gateway.chat(text, temperature=0, max_tokens=12, stream=True)
        said = "".join(chunk.choices[0].delta.content for chunk in stream)
        assert said == whole.choices[0].message.content
        assert len(said.split()) == 12
        assert [headers["x-kvatlas-cached-tokens"] for headers in (cold, warm)] == ["0", "96"]
        assert fleet.engine_of(warm["x-kvatlas-node"]) in fleet.decoders
        assert seen_by(fleet, text)[0].body["max_tokens"] == 1
    assert handed_over(fleet) == before + (4 if fleet.engines[0].settings.dialect == "vllm" else 8)
    assert not any(engine.kv_transfers.pending_prompts for engine in fleet.prefillers)
    wait_until(lambda: is_clean(fleet))


def test_a_decode_node_that_holds_most_of_a_prompt_needs_no_prefill_node_on_vllm(fleet, gateway):
    is_vllm, history = fleet.engines[0].settings.dialect == "vllm", user(new_text(3_000))
    gateway.chat(history)
    for new_words, skips in ((50, is_vllm), (2_500, False)):
        fleet.settle()
        history, before = history + user(new_text(new_words)), handed_over(fleet)
        headers, _ = gateway.chat(history)
        assert handed_over(fleet) == before + (not skips)
        assert int(headers["x-kvatlas-cached-tokens"]) > 2_900
        assert fleet.engine_of(headers["x-kvatlas-node"]) in fleet.decoders
    wait_until(lambda: is_clean(fleet))


def test_messages_and_responses_are_handed_over_too(fleet, gateway):
    before, messages = handed_over(fleet), gateway.anthropic().messages
    assert messages.create(model="sim", max_tokens=9, messages=user("hi")).usage.output_tokens == 9
    assert gateway.openai.responses.create(model="sim", input="hi").usage.output_tokens == 16
    assert messages.count_tokens(model="sim", messages=user("hi")).input_tokens == 6
    assert handed_over(fleet) == before + 2


@pytest.mark.parametrize("side", ["prefillers", "decoders"])
def test_a_failing_node_of_either_side_is_replaced(fleet, gateway, side):
    text, retries = new_text(), gateway.metric("retries_total")
    for engine in getattr(fleet, side):  # one of them is the first choice
        with failing([engine], CHAT, 500):
            for stream in (False, True):
                mostly_new = f"{text} {new_text(300)}"  # or a decode node would serve it alone
                assert list(gateway.chat(mostly_new, stream=stream, prompt_cache_key=text)[1])
    assert gateway.metric("retries_total") > retries
    wait_until(lambda: is_clean(fleet))


@pytest.mark.parametrize("side", ["prefillers", "decoders"])
def test_when_a_whole_side_refuses_the_other_is_released(fleet, gateway, side):
    with failing(getattr(fleet, side), CHAT, 400), pytest.raises(openai.BadRequestError):
        gateway.chat(new_text(), stream=True)
    wait_until(lambda: is_clean(fleet), 10)  # long before an engine would give up by itself


def test_a_hang_up_ends_both_sides(fleet, gateway):
    body = {"model": "sim", "messages": user("hi"), "max_tokens": 30_000, "ignore_eos": True}
    with contextlib.closing(http.client.HTTPConnection(gateway.address)) as connection:
        connection.request("POST", CHAT, json.dumps(body))
        wait_until(lambda: any(engine.in_flight for engine in fleet.decoders))
    wait_until(lambda: is_clean(fleet), 10)


def test_the_simulated_engines_refuse_a_wrong_hand_over(fleet):
    body = {"model": "sim", "prompt": "one two three", "max_tokens": 1}
    prefiller, decoder = fleet.prefillers[0], fleet.decoders[0]
    if prefiller.settings.dialect == "sglang":
        assert fetch(f"{decoder.url}/v1/completions", body)[0] == 400
        wrong_rank = body | {"bootstrap_room": 3, "routed_dp_rank": 0}
        assert fetch(f"{prefiller.url}/v1/completions", wrong_rank)[0] == 500
    else:
        reply = prefiller.post(
            "/v1/completions", body | {"kv_transfer_params": {"do_remote_decode": True}}
        )
        body["kv_transfer_params"] = reply["kv_transfer_params"]
        assert [fetch(f"{decoder.url}/v1/completions", body)[0] for _ in range(2)] == [200, 500]


@pytest.mark.parametrize("fleet", ["vllm"], indirect=True)  # SGLang transfers each sequence's own
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["my secret word is apple", "my secret word is river"]},
        {"prompt": [[1, 2, 3], [4, 5, 6]]},
        {"n": 2},
        {"use_beam_search": True},
        {"prompt_logprobs": 1},
    ],
    ids=["texts", "tokens", "n", "beams", "logprobs"],
)
def test_one_prompts_kv_is_never_offered_to_several_sequences(fleet, gateway, fields, stream):
    mark = new_text(1)
    body = {"model": "sim", "prompt": "one two", "stream": stream, "user": mark} | fields
    fetch(f"{gateway.url}/v1/completions", body)
    (seen,) = seen_by(fleet, mark)
    assert "kv_transfer_params" not in seen.body
    assert any(seen in engine.completions for engine in fleet.decoders)
    wait_until(lambda: is_clean(fleet))


def test_a_request_that_skips_prefill_is_booked_on_its_decode_node_alone(fleet):
    with fleet.client.place("sim", range(100), pair=True, fallbacks=1) as placement:
        decoder = placement.decode.node
        placement.skip_prefill()
        assert (placement.node, placement.decode, placement.fallbacks) == (decoder, None, ())
        wait_until(lambda: [n.node for n in fleet.client.nodes("sim") if n.bookings] == [decoder])
    wait_until(lambda: is_clean(fleet))
