"""A stream cut at every token, from an engine whose tokens are pieces of UTF-8."""

import asyncio
import codecs
import json

import pytest

from kvatlas_engines.requests import CHAT, TEXT
from kvatlas_routing.apis import APIS
from kvatlas_routing.continuation.cut import find_cut
from kvatlas_routing.continuation.rules import after_output, is_continuable, stop_strings
from kvatlas_routing.continuation.transcript import Transcript
from kvatlas_routing.errors import ApiError
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.sse import SseReader

PROMPT = [0, 1]
PIECES = [b"Q", b":", b"<think>", b"hm", b"m", b"</think>", b"caf", b"\xc3", b"\xa9", b" au"]
PIECES += [b" lait", b' "token_ids":[1]', b" E", b"at", b" it", b" E", b"ND", b" never"]
THINKING, PLAIN = list(range(2, len(PIECES))), list(range(6, len(PIECES)))


def request(path=CHAT, **fields):
    return ApiRequest(path=path, body={"stream": True} | fields, pool="m")


async def spell(ids):
    return b"".join(PIECES[n] for n in ids).decode(errors="replace")


def engine(name, prompt, reply, stop="", per_chunk=1, reasons_on=True):
    """The chunks of a chat. Like vLLM, it holds back text that may become the stop string."""
    envelope = {"id": name, "created": len(name)}
    yield envelope | {"choices": [{"delta": {"role": "assistant"}}], "prompt_token_ids": prompt}
    decoder, text, sent = codecs.getincrementaldecoder("utf-8")(), "", 0
    field = "reasoning" if reasons_on and 2 in prompt and 5 not in prompt else "content"
    for start in range(0, len(reply), per_chunk):
        ids, delta = reply[start : start + per_chunk], {}
        for token in ids:
            field = {2: "reasoning", 5: "content"}.get(token, field)
            piece = "" if token in (2, 5) else decoder.decode(PIECES[token])
            if field == "content":
                text += piece
            elif piece:
                delta["reasoning"] = delta.get("reasoning", "") + piece
        is_last = start + per_chunk >= len(reply) or bool(stop and stop in text)
        text = text.partition(stop)[0] if stop else text
        end = len(text) if is_last else max(len(text) - max(len(stop) - 1, 0), sent)
        delta, sent = delta | {"content": text[sent:end]}, end
        choice = {"delta": delta, "token_ids": ids, "finish_reason": "stop" if is_last else None}
        yield envelope | {"choices": [choice]}
        if is_last:
            usage = {"prompt_tokens": len(prompt), "completion_tokens": start + len(ids)}
            yield envelope | {"choices": [], "usage": usage}
            return


def through(transcript, chunks):
    wire = b"".join(b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks)
    return [json.loads(transcript.edit(e).text[5:]) for e in SseReader(APIS[CHAT]).feed(wire)]


def said(chunks):
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks if chunk["choices"]]
    fields = ("role", "reasoning", "content")
    return [*("".join(d.get(field) or "" for d in deltas) for field in fields), chunks[-1]["usage"]]


def interrupted(asked, reply, after, second=engine, **style):
    """What the caller gets if the first engine dies after some chunks. None without a cut."""
    transcript, stops = Transcript(asked), stop_strings(asked)
    got = through(transcript, list(engine("first", PROMPT, reply, *stops, **style))[:after])
    if not (cut := asyncio.run(find_cut(transcript, stops, spell))):
        return None
    if unsent := transcript.cut(*cut):
        got.append(json.loads(unsent.data))
    rest = second("other", PROMPT + reply[: cut.tokens], reply[cut.tokens :], *stops)
    return got + through(transcript, rest)


@pytest.mark.parametrize(
    ("reply", "fields", "per_chunk"),
    [
        (PLAIN, {}, 1),
        (PLAIN, {}, 2),
        (THINKING, {}, 1),
        (PLAIN, {"stop": " END"}, 1),
        (PLAIN, {"stop": [" END"]}, 2),
        ([4] * 12, {"stop": "####", "tools": [{}]}, 1),
        ([2, 3, 5, 6, 9, 10, 14], {"stop": "##"}, 1),
    ],
)
def test_wherever_its_engine_dies_the_caller_gets_one_whole_reply(reply, fields, per_chunk):
    asked = request(**fields)
    whole = list(engine("first", PROMPT, reply, *stop_strings(asked)))
    chunks = len(list(engine("first", PROMPT, reply, *stop_strings(asked), per_chunk=per_chunk)))
    for after in range(1, chunks - 1):
        got = interrupted(asked, reply, after, per_chunk=per_chunk)
        assert said(got) == said(whole), after
        assert {(chunk["id"], chunk["created"]) for chunk in got} == {("first", 5)}
        assert not any(choice.get("token_ids") for chunk in got for choice in chunk["choices"])
        assert not any(chunk.get("prompt_token_ids") for chunk in got)


def test_a_caller_who_sees_the_ids_gets_each_once_or_an_error():
    asked = request(return_token_ids=True)
    got = interrupted(asked, PLAIN, 2)
    assert [n for c in got[:-1] for n in c["choices"][0].get("token_ids", ())] == PLAIN
    assert [chunk["prompt_token_ids"] for chunk in got if "prompt_token_ids" in chunk] == [PROMPT]
    assert interrupted(asked, PLAIN, 3) is None  # it has half a character's token


def test_an_engine_that_starts_over_or_loses_the_reasoning_is_not_relayed():
    with pytest.raises(ApiError, match="ignored the reply's tokens"):
        interrupted(request(), PLAIN, 5, lambda name, *_: engine(name, PROMPT, PLAIN))
    with pytest.raises(ApiError, match="reasoning from content"):
        interrupted(request(), THINKING, 3, lambda *given: engine(*given, reasons_on=False))


@pytest.mark.parametrize(
    "choice",
    [{"delta": {"tool_calls": [{"index": 0}]}, "token_ids": [6]}, {"delta": {"content": "no ids"}}],
)
def test_nothing_goes_on_from_half_a_tool_call_or_from_text_without_ids(choice):
    transcript = Transcript(request())
    through(transcript, [next(engine("first", PROMPT, PLAIN))])
    assert transcript.is_exact
    through(transcript, [{"choices": [choice]}])
    assert not transcript.is_exact


@pytest.mark.parametrize(
    ("fields", "is_exact"),
    [
        ({"temperature": 0.7, "top_p": 0.9, "n": 1, "frequency_penalty": 0, "user": "u"}, True),
        ({"tools": [{}], "tool_choice": "auto", "response_format": {"type": "text"}}, True),
        ({"seed": 1, "temperature": 0}, True),
        ({"seed": 0}, False),
        ({"n": 2}, False),
        ({"max_tokens": "30"}, False),
        ({"stream": False}, False),
        ({"tool_choice": "required"}, False),
        ({"response_format": {"type": "json_object"}}, False),
        ({"structured_outputs": {"regex": "a+"}}, False),
        ({"presence_penalty": 0.5}, False),
        ({"echo": True}, False),
        ({"a_field_of_tomorrow": 1}, False),
    ],
)
def test_only_requests_without_state_in_the_engine_are_continued(fields, is_exact):
    assert is_continuable(request(**fields), "vllm") == is_exact


def test_each_engine_continues_its_own_routes_within_what_is_left_of_the_limits():
    kinds = ("vllm", "sglang", "unknown")
    assert [is_continuable(request(CHAT), kind) for kind in kinds] == [True, False, False]
    assert [is_continuable(request(TEXT), kind) for kind in kinds] == [True, True, False]
    assert after_output(request(TEXT), 5)["max_tokens"] == 11
    assert after_output(request(TEXT, max_tokens=None), 5)["max_tokens"] == 11
    assert "max_tokens" not in after_output(request(CHAT), 5)
    body = after_output(request(max_completion_tokens=9, min_tokens=3), 5)
    assert (body["max_completion_tokens"], body["min_tokens"]) == (4, 0)
