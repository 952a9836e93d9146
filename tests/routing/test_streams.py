import asyncio
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvatlas_engines.requests import CHAT
from kvatlas_gateway.response_cache import chunks
from kvatlas_routing.apis import APIS
from kvatlas_routing.errors import ApiError
from kvatlas_routing.exchange import Handling
from kvatlas_routing.progress import Stage
from kvatlas_routing.sse import DONE
from tests.routing.rig import Rig

USAGE = {"prompt_tokens": 40, "prompt_tokens_details": {"cached_tokens": 32}}


def chunk(index, finish_reason=None, logprobs=None, **delta):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason, "logprobs": logprobs}
    return {"id": "c", "object": "chat.completion.chunk", "choices": [choice]}


def wire(*events):
    return b"".join(chunks.event(json.dumps(each).encode()) for each in events)


def streaming(keep):
    """An exchange whose stream has begun, and whose caller did not ask for usage."""
    exchange = asyncio.run(Rig().exchange(handling=Handling(keeps_chunks=keep), stream=True))
    exchange.begin(200, {})
    return exchange


def read(received):
    exchange = streaming(keep=True)
    return b"".join(map(exchange.feed, received)), exchange.response, exchange


CHUNKS = [
    chunk(1, role="assistant", tool_calls=[{"index": 0, "id": "t", "function": {"name": "f"}}]),
    chunk(0, role="assistant", content='an "error" ', logprobs={"content": [1]}),
    chunk(1, tool_calls=[{"index": 0, "id": "t", "function": {"arguments": "{"}}]),
    chunk(0, "stop", role="assistant", content="usage", logprobs={"content": [2]}),
    chunk(1, "tool_calls", tool_calls=[{"index": 0, "function": {"arguments": "}"}}]),
]
WHOLE_STREAM = wire(*CHUNKS, {"choices": [], "usage": USAGE}) + DONE


@given(st.integers(1, 200), st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_reads_the_same_however_it_is_cut(size, newline):
    sent = (b": hello\n\n" + WHOLE_STREAM).replace(b"\n", newline)
    passed, response, _ = read(sent[i : i + size] for i in range(0, len(sent), size))
    assert passed == b": hello\n\n" + wire(*CHUNKS)
    assert (response.ending, response.cached_tokens) == (DONE, 32)


def test_interleaved_choices_are_assembled_and_survive_a_replay():
    completion = chunks.assemble(read([WHOLE_STREAM])[1].chunks)
    first, second = json.loads(completion)["choices"]
    assert first["message"] == {"role": "assistant", "content": 'an "error" usage'}
    assert first["logprobs"] == {"content": [1, 2]}
    call = {"id": "t", "function": {"name": "f", "arguments": "{}"}}
    assert second["message"]["tool_calls"] == [call]
    assert chunks.is_finished(completion)

    replayed = read([chunks.replay(completion, show_usage=True)])[1].chunks
    assert json.loads(chunks.assemble(replayed)) == json.loads(completion)
    assert b"prompt_tokens" not in chunks.replay(completion, show_usage=False)


@pytest.mark.parametrize("ending", [None, "abort", "error"])
def test_a_choice_that_was_given_up_is_not_finished(ending):
    kept = read([wire(chunk(0, "stop"), chunk(1, ending))])[1].chunks
    assert not chunks.is_finished(chunks.assemble(kept))


def test_an_error_as_the_first_event_leaves_room_for_a_retry():
    passed, response, exchange = read([wire({"error": {"message": "full", "code": 503}}) + DONE])
    assert (passed, exchange.stage, response.ending, exchange.error.status) == (
        b"",
        Stage.REJECTED,
        b"",
        503,
    )


@pytest.mark.parametrize(
    "said",
    [b"no", b'{"error":"no"}', b'{"detail":"no"}', b'{"object":"error","message":"no"}'],
)
def test_any_engines_error_takes_openais_shape(said):
    error = json.loads(APIS[CHAT].error_body(ApiError.from_engine(500, said)))["error"]
    assert error == {"message": "no", "type": "server_error", "param": None, "code": None}


@given(
    st.lists(
        st.sampled_from(
            [
                wire(CHUNKS[0]),
                wire(CHUNKS[1]),
                wire({"choices": [], "usage": USAGE}),
                wire({"meta_info": {"prompt_tokens": 7}}),
                wire({"error": {"message": "full", "code": 503}}),
                wire({"object": "error", "message": "full"}),
                b'data: {"choices":[{"text":"a"}],"usage":null}\n\n',
                b": alive\n\n",
                DONE,
            ]
        )
    ),
    st.sets(st.integers(0, 1000), max_size=3),
    st.integers(1, 3),
)
def test_passing_chunks_on_unread_changes_nothing(events, cuts, together):
    """An exchange that keeps the chunks reads every one."""
    sent, ends = b"".join(events), itertools.accumulate(map(len, events))
    edges = sorted({0, len(sent), *cuts, *list(ends)[::together]})

    def outcome(keep):
        exchange = streaming(keep)
        passed = [exchange.feed(sent[start:end]) for start, end in itertools.pairwise(edges)]
        status = exchange.error and exchange.error.status
        return passed, exchange.prefill_usage, exchange.response.ending, status

    assert outcome(keep=False) == outcome(keep=True)
