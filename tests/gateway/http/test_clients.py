"""What agents, browsers and SDKs send, which an engine would take as it is."""

import codecs
import http.client
import json

import anthropic
import pytest
from aiohttp import web

from tests.gateway.rig import Gateway, new_text, user
from tests.routing.rig import Rig
from tests.support.agent_sessions import attribution, codex
from tests.support.engines import Fleet, fetch
from tests.support.processes import Processes
from tests.support.status import status_of
from tests.support.text_requests import CHAT, MESSAGES, RESPONSES, texts

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with (
        Processes(tmp_path_factory.mktemp("fleet")) as processes,
        Fleet(processes, 1, dialect="sglang") as started,
    ):
        yield started


@pytest.fixture(scope="module")
def gateway(fleet):
    with Gateway(fleet, allowed_origins=[ORIGIN]) as started:
        yield started


@pytest.fixture
def answer_with(fleet):
    """Has the engine answer one path with what a function of the request returns."""

    def install(path, respond):
        fleet.engines[0].answers[path] = respond

    yield install
    fleet.engines[0].answers.clear()


def test_claude_codes_attribution_block_does_not_spoil_the_prefix(fleet, gateway):
    rules, cached = new_text(), []
    for _ in range(2):
        reply = gateway.anthropic().messages.create(
            model="sim", system=[attribution(), *texts(rules)], messages=user("Hi"), max_tokens=1
        )
        cached.append(reply.usage.cache_read_input_tokens)
    assert cached == [0, 96]
    gateway.chat([{"role": "system", "content": [attribution(), *texts(rules)]}, *user("Hi")])
    assert "billing" not in str(list(fleet.engines[0].requests))


@pytest.mark.parametrize("shape", [str, texts])
def test_a_system_prompt_that_was_joined_to_the_block_stays(fleet, gateway, shape):
    system = shape(f"{attribution()['text']}\nBe brief.")
    gateway.anthropic().messages.create(
        model="sim", system=system, messages=user("Hi"), max_tokens=1
    )
    assert fleet.engines[0].requests[-1].body["system"] == shape("Be brief.")


def test_the_simulated_engine_takes_a_session_of_codex(gateway):
    for route, body in codex("Fix it.", 4):
        status, reply = fetch(gateway.url + route, body)
        assert status == 200, reply


@pytest.mark.parametrize(
    "header", ["x-kvatlas-session", "x-claude-code-session-id", "x-session-affinity", "session-id"]
)
async def test_each_clients_header_names_the_session(header):
    async def session(**headers):
        await (rig := Rig()).exchange(
            headers={name.replace("_", "-"): v for name, v in headers.items()}
        )
        return rig.options["session"]

    first = await session(**{header: "a"})
    assert first == await session(**{header: "a"}) != await session(**{header: "b"})
    assert first and first != await session(**{header: "a"}, x_claude_code_agent_id="subagent")
    assert await session() is None


def test_a_request_right_after_its_adapter_was_loaded_is_served(processes):
    with Fleet(processes, 1) as fleet, Gateway(fleet) as gateway:
        for number in range(3):
            fleet.engines[0].load_adapter(name := f"new{number}")
            assert gateway.chat("Hi", model=name)[1].model == name


def test_conversations_that_cannot_be_tokenized_show_in_status(fleet, gateway, answer_with):
    async def complete(_):
        return web.json_response({})

    answer_with(RESPONSES, complete)
    gateway.chat(new_text())
    for _ in range(6):
        body = {"model": "sim", "input": [*user("Fix it."), {"type": "local_shell_call"}]}
        assert fetch(gateway.url + RESPONSES, body)[0] == 200
    (pool,) = status_of(fleet.server).pools
    assert (
        pool.traffic.total.untokenized_placements == gateway.metric("tokenize_failures_total") == 6
    )
    assert "no_tokens" in [warning.kind for warning in pool.warnings]


def ask(gateway, method, headers, body=None):
    connection = http.client.HTTPConnection(gateway.address)
    try:
        connection.request(method, CHAT, body, headers)
        response = connection.getresponse()
        return response.status, response.headers
    finally:
        connection.close()


@pytest.mark.parametrize(("origin", "allowed"), [(ORIGIN, True), ("https://other.example", False)])
def test_a_browser_may_call_only_from_an_allowed_origin(gateway, origin, allowed):
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    status, headers = ask(gateway, "OPTIONS", {"Origin": origin} | preflight)
    assert (status, headers["Access-Control-Allow-Origin"]) == (
        (200, origin) if allowed else (403, None)
    )
    for body in ({"messages": user("Hi")}, {"messages": user("Hi"), "stream": True}, {}):
        _, headers = ask(gateway, "POST", {"Origin": origin}, json.dumps(body))
        assert headers["Access-Control-Allow-Origin"] == (origin if allowed else None)


def test_a_body_may_have_a_byte_order_mark_and_no_model(gateway):
    body = codecs.BOM_UTF8 + json.dumps({"messages": user("Hi")}).encode()
    status, text = fetch(gateway.url + CHAT, body)
    assert (status, json.loads(text)["model"]) == (200, "sim")


@pytest.mark.parametrize("status", [503, 529])
def test_an_engines_anthropic_error_passes_unchanged(gateway, answer_with, status):
    said = {"type": "error", "error": {"type": "overloaded_error", "message": "Full"}, "id": "r"}

    async def refuse(_):
        return web.json_response(said, status=status)

    answer_with(MESSAGES, refuse)
    with pytest.raises(anthropic.APIStatusError) as raised:
        gateway.anthropic().messages.create(model="sim", messages=user("Hi"), max_tokens=1)
    assert (raised.value.status_code, raised.value.body) == (status, said)


def test_a_recording_reaches_the_engine_whole(gateway, answer_with):
    audio = bytes(range(256)) * 2000 + b'\r\n--\r\nContent-Disposition: form-data; name="model"'

    async def transcribe(request):
        form = await request.post()
        assert form["file"].file.read() == audio
        return web.json_response({"text": f"{form.getall('model')} {form['language']}"})

    answer_with("/v1/audio/transcriptions", transcribe)
    create = gateway.openai.audio.transcriptions.create
    assert create(model="sim", file=("a.wav", audio), language="de").text == "['sim'] de"


@pytest.mark.parametrize(
    "kind",
    [
        "application/json",
        *(f"multipart/form-data{rest}" for rest in ("", "; boundary=a", '; boundary="a"; b*')),
    ],
)
def test_a_recording_that_is_no_whole_form_is_refused(gateway, kind):
    status, text = fetch(
        f"{gateway.url}/v1/audio/transcriptions", b"--a\r\n", {"Content-Type": kind}
    )
    assert status == 400 and "form" in text
