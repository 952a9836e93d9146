import contextlib
import http.client
import json

import openai
import pytest

from tests.gateway.rig import Gateway, bookings, failing, new_text, seen_by, user
from tests.support.engines import fetch
from tests.support.processes import wait_until

CHAT = "/v1/chat/completions"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"required": ["at"]}}}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
KEYS = {"red": "r" * 20, "blue": "b" * 20}


def test_models_include_adapters(gateway):
    assert {m.id: m.parent for m in gateway.openai.models.list()} == {"sim": None, "poet": "sim"}
    assert gateway.openai.models.retrieve("poet").id == "poet"


@pytest.mark.parametrize(
    "fields",
    [{}, {"model": "poet"}, {"tools": [WEATHER]}, {"extra_body": {"cache_salt": "mine"}}],
    ids=["plain", "adapter", "tools", "salt"],
)
def test_a_second_turn_lands_on_the_warm_node_as_predicted(fleet, gateway, fields):
    messages = user(new_text())
    cold, first = gateway.chat(messages, **fields)
    fleet.settle()
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *user("more")]
    warm, stream = gateway.chat(
        messages, stream=True, stream_options={"include_usage": True}, **fields
    )
    usage = list(stream)[-1].usage

    assert (warm["x-kvatlas-node"], warm["x-kvatlas-cache"]) == (cold["x-kvatlas-node"], "prefix")
    assert int(warm["x-kvatlas-cached-tokens"]) == usage.prompt_tokens_details.cached_tokens > 100
    assert int(warm["x-kvatlas-prompt-tokens"]) == usage.prompt_tokens


def test_a_stream_says_the_same_and_hides_the_usage_that_only_the_gateway_asked_for(fleet, gateway):
    text = new_text()
    headers, whole = gateway.chat(text, temperature=0)
    chunks = list(gateway.chat(text, temperature=0, stream=True)[1])

    assert headers["x-kvatlas-cache"] == "miss"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert not any(chunk.usage for chunk in chunks)
    assert {"include_usage": True} in [s.body.get("stream_options") for s in seen_by(fleet, text)]


@pytest.mark.parametrize("prompt", [new_text(), list(range(700, 800))], ids=["text", "tokens"])
@pytest.mark.filterwarnings("ignore:deprecated")  # the route is, in the `openai` package
def test_text_completions_are_placed_by_their_tokens(fleet, gateway, prompt):
    request = {"model": "sim", "prompt": prompt, "temperature": 0}
    whole = json.loads(fetch(f"{gateway.url}/v1/completions", request)[1])
    fleet.settle()
    again = gateway.openai.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in again) == whole["choices"][0]["text"]
    assert again.response.headers["x-kvatlas-cached-tokens"] == "96"


def test_unknown_fields_and_trace_context_go_upstream_but_other_headers_do_not(fleet, gateway):
    text, trace_id = new_text(), "0af7651916cd43dd8448eb211c80319c"
    body = {"model": "sim", "messages": user(text), "novel": {"z": [2**70, 0.1, None], "a": "é"}}
    headers = {"traceparent": f"00-{trace_id}-b7ad6b7169203331-01", "tracestate": "a=b"}
    private = {"Authorization": "Bearer mine", "Cookie": "a=b", "X-data-parallel-rank": "7"}
    assert fetch(gateway.url + CHAT, body, headers | private)[0] == 200

    (seen,) = seen_by(fleet, text)
    assert json.dumps(seen.body) == json.dumps(body)
    assert (seen.headers["traceparent"][3:35], seen.headers["tracestate"]) == (trace_id, "a=b")
    assert not any(seen.headers.get(name) == value for name, value in private.items())


def test_without_tokens_a_conversation_is_served_and_stays_on_its_node(fleet, gateway):
    messages, nodes = user(new_text()), set()
    with failing(fleet.engines, "/tokenize", 500):
        for _ in range(6):
            nodes.add(gateway.chat(messages)[0]["x-kvatlas-node"])
            messages += [{"role": "assistant", "content": "yes"}, *user("and?")]
    assert len(nodes) == 1
    assert gateway.metric("tokenize_failures_total") >= 6


def test_why_tokenizing_fails_is_logged_once_for_many_requests(fleet, caplog):
    with Gateway(fleet) as gateway, failing(fleet.engines, "/tokenize", 404):
        for _ in range(3):
            gateway.chat(new_text())
    (line,) = (message for message in caplog.messages if "tokenizing failed" in message)
    assert "status 404" in line


@pytest.mark.parametrize("stream", [False, True])
def test_a_failing_node_is_retried_on_the_fallback(fleet, gateway, stream):
    text = new_text()
    warm = gateway.chat(text)[0]["x-kvatlas-node"]
    fleet.settle()
    with failing([fleet.engine_of(warm)], CHAT, 503):
        headers, reply = gateway.chat(text, stream=stream)
        assert (list(reply)[-1] if stream else reply).choices[0].finish_reason == "stop"
    assert headers["x-kvatlas-node"] != warm
    assert len(seen_by(fleet, text)) == 3
    wait_until(lambda: bookings(fleet) == 0)


@pytest.mark.parametrize(("theirs", "ours", "tries"), [(400, 400, 1), (500, 500, 2), (401, 502, 2)])
def test_an_engines_error_is_retried_unless_the_request_is_at_fault(
    fleet, gateway, theirs, ours, tries
):
    text = new_text()
    with failing(fleet.engines, CHAT, theirs), pytest.raises(openai.APIStatusError) as raised:
        gateway.chat(text, stream=True)
    assert (raised.value.status_code, len(seen_by(fleet, text))) == (ours, tries)
    assert raised.value.body.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_aborts_the_engines_request_and_frees_the_booking(fleet, gateway, stream):
    aborts = sum(engine.aborts for engine in fleet.engines)
    body = {"model": "sim", "messages": user(new_text()), "stream": stream} | ENDLESS
    with contextlib.closing(http.client.HTTPConnection(gateway.address)) as connection:
        connection.request("POST", CHAT, json.dumps(body))
        wait_until(lambda: any(e.in_flight for e in fleet.engines) and bookings(fleet) == 1)
        if stream:  # the first token is reported while the request still runs
            wait_until(lambda: not any(node.queued_tokens for node in fleet.client.nodes("sim")))
    wait_until(lambda: sum(engine.aborts for engine in fleet.engines) == aborts + 1)
    wait_until(lambda: bookings(fleet) == 0 and gateway.metric("in_flight") == 0)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, b"{", 400, "not a JSON object"),
        (CHAT, b"[]", 400, "not a JSON object"),
        (CHAT, b'{"model": "\xff"}', 400, "not a JSON object"),
        (CHAT, b'{"model": "\\ud83d"}', 400, "half a character"),
        (CHAT, b'{"a":' + b"[" * 100_000, 400, "nested too deeply"),
        (CHAT, b" " * (2 << 20), 413, "1,048,576 bytes"),
        (CHAT, {"model": "sim"}, 400, "`messages` is required"),
        (CHAT, {"model": "sim", "messages": ["hi"]}, 400, "must be an object"),
        (CHAT, {"model": "sim", "messages": user("hi"), "cache_salt": 1}, 400, "must be a string"),
        (CHAT, {"model": "sim", "messages": user("hi"), "stream": "no"}, 400, "true or false"),
        (CHAT, {"model": "other", "messages": user("hi")}, 404, "`other` does not exist"),
        ("/v1/completions", {"model": "sim", "prompt": [-1]}, 400, "token"),
        ("/v1/completions", {"model": "sim"}, 400, "`prompt` is required"),
        ("/v1/files", {}, 404, "POST /v1/files"),
        (CHAT, None, 405, "GET"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_get_an_error_in_openais_shape(gateway, path, body, status, words):
    answered, text = fetch(gateway.url + path, body)
    error = json.loads(text)["error"]
    assert (answered, error.keys()) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]
    assert '"other"' not in fetch(f"{gateway.url}/metrics")[1]


def test_a_wrongly_compressed_body_is_refused_without_a_traceback(fleet, caplog):
    with Gateway(fleet) as gateway:
        status, text = fetch(gateway.url + CHAT, b"not gzip", {"Content-Encoding": "gzip"})
    assert (status, "wrongly encoded" in text) == (400, True)
    assert "Traceback" not in caplog.text


def test_tenants_share_no_prefix_and_keys_rotate_without_a_restart(fleet, tmp_path):
    keys, text = tmp_path / "keys", new_text()
    keys.write_text("".join(f"{tenant} {key}\n" for tenant, key in KEYS.items()))
    with Gateway(fleet, api_keys_file=keys) as gateway:

        def status_with(key):
            return fetch(f"{gateway.url}/v1/models", headers={"Authorization": f"Bearer {key}"})[0]

        assert gateway.layer(text, key=KEYS["red"]) == "miss"
        fleet.settle()
        reds = {"cache_salt": seen_by(fleet, text)[0].body["cache_salt"]}
        assert gateway.layer(text, key=KEYS["red"]) == "prefix"
        assert gateway.layer(text, key=KEYS["blue"]) == "miss"
        assert gateway.layer(text, key=KEYS["blue"], extra_body=reds) == "miss"
        with pytest.raises(openai.AuthenticationError):
            gateway.chat(text, key="n" * 20)

        keys.write_text(f"red {'n' * 20}\n")
        wait_until(lambda: status_with(KEYS["red"]) == 401)
        assert gateway.layer(text, key="n" * 20) == "prefix"
