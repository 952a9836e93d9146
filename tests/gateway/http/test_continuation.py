"""Replies whose engines die."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.gateway.rig import Gateway, bookings, new_text, seen_by, user
from tests.support.engines import Fleet
from tests.support.processes import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # text completions
ENGINE = {"decode_s_per_token": 0.01, "reply_tokens": 150}


def open_stream(gateway, text, is_chat=True):
    fields = {"model": "sim", "temperature": 0, "max_tokens": 120, "stream": True}
    fields["stream_options"] = {"include_usage": True}
    if is_chat:
        fields["stop"] = "#"
        return gateway.openai.chat.completions.create(messages=user(text), **fields)
    return gateway.openai.completions.create(prompt=text, **fields)


def read(stream, after_chunk=lambda number: None):
    chunks = []
    for number, chunk in enumerate(stream):
        chunks.append(chunk)
        after_chunk(number)
    choices = [chunk.choices[0].model_dump() for chunk in chunks[:-1]]
    assert len({chunk.id for chunk in chunks}) == 1
    assert not any(choice.get("token_ids") or choice.get("prompt_token_ids") for choice in choices)
    text = "".join(c.get("text") or (c.get("delta") or {}).get("content") or "" for c in choices)
    usage = chunks[-1].usage
    counts = usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
    return text, choices[-1]["finish_reason"], counts


def killing(fleet, *chunk_numbers):
    def after_chunk(number):
        if number in chunk_numbers:
            live = (e for e in fleet.engines if e._thread.is_alive())
            next(engine for engine in live if engine.in_flight).stop()

    return after_chunk


@pytest.mark.parametrize(
    ("dialect", "is_chat"), [("vllm", True), ("vllm", False), ("sglang", False)]
)
def test_a_stream_outlives_two_engines(processes, dialect, is_chat):
    with Fleet(processes, 3, dialect=dialect, **ENGINE) as fleet, Gateway(fleet) as gateway:
        text = new_text()
        whole = read(open_stream(gateway, text, is_chat))
        assert read(open_stream(gateway, text, is_chat), killing(fleet, 5, 60)) == whole
        assert gateway.metric("continuations_total") == 2
        wait_until(lambda: bookings(fleet) == 0)


def test_a_continued_reply_is_stored_whole_in_the_response_cache(processes):
    with Fleet(processes, 2, **ENGINE) as fleet, Gateway(fleet, exact_cache=True) as gateway:
        wait_until(lambda: gateway.layer("hello", max_tokens=1) == "exact")
        text = new_text()
        continued = read(open_stream(gateway, text), killing(fleet, 5))
        assert read(open_stream(gateway, text)) == continued
        assert len(seen_by(fleet, text)) == 2


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        ({"ignores_prompt_ids": True}, "ignored the reply's tokens"),
        ({"agent_flags": ["--model-version", "v2"]}, "failed|ended early"),
    ],
)
def test_without_a_fit_engine_it_ends_with_an_error_and_repeats_nothing(
    processes, other, complaint
):
    endless = {"temperature": 0, "max_tokens": 30_000, "extra_body": {"ignore_eos": True}}
    with Fleet(processes, 1, **ENGINE) as fleet, Gateway(fleet) as gateway:
        text, said = new_text(), ""
        _, stream = gateway.chat(text, stream=True, **endless)
        spare = fleet.add_engine(**other | {"decode_s_per_token": 0})
        fleet.engines[0].stop()
        with pytest.raises(openai.APIError, match=complaint):
            for chunk in stream:
                said += chunk.choices[0].delta.content
        body = {"messages": user(text), "temperature": 0, "ignore_eos": True}
        whole = spare.post("/v1/chat/completions", body | {"max_tokens": len(said.split())})
        assert said == whole["choices"][0]["message"]["content"]


def test_a_reply_that_the_caller_has_seen_nothing_of_runs_again_if_its_engine_is_dead(processes):
    with (
        Fleet(processes, 2, **ENGINE) as fleet,
        Gateway(fleet) as gateway,
        ThreadPoolExecutor() as threads,
    ):
        asking = threads.submit(gateway.chat, new_text(), n=1, frequency_penalty=1)
        wait_until(lambda: [engine for engine in fleet.engines if engine.in_flight])[0].stop()
        assert asking.result()[1].usage.completion_tokens == 150
