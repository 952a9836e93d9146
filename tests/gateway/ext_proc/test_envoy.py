"""The official clients, through a real Envoy and real pickers, to simulated engines."""

import asyncio
import json
from collections import defaultdict

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.gateway.ext_proc.rig import CHAT, DESTINATION, Envoy, Picker, address_of
from tests.gateway.rig import bookings, failing, new_text, seen_by, user
from tests.support.engines import fetch
from tests.support.processes import Processes, wait_until
from tests.support.status import status_of

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
every_mode = pytest.mark.parametrize(
    "envoy", ["bypass", "duplex", "streamed", "unobserved"], indirect=True
)


@pytest.fixture(scope="module")
def envoys(fleet, tmp_path_factory):
    """Two pickers serve the one pool."""
    with Processes(tmp_path_factory.mktemp("envoy")) as processes:
        pickers = [Picker(processes, fleet, "--fallback-list") for _ in range(2)]
        started = {
            mode: Envoy(processes, fleet, [picker.wait() for picker in pickers], mode)
            for mode in every_mode.args[1]
        }
        yield started
        assert not processes.tracebacks()


@pytest.fixture(params=["bypass", "duplex"])
def envoy(request, envoys, fleet):
    yield envoys[request.param].wait()
    wait_until(lambda: bookings(fleet) == 0)


def reported(fleet):
    return status_of(fleet.server).pools[0].traffic.total.reported_placements


def test_second_turns_land_on_the_warm_engine_as_predicted(fleet, envoy):
    for _ in range(6):
        messages = user(new_text())
        cold, first = envoy.chat(messages)
        assert first.usage.prompt_tokens_details.cached_tokens == 0
        assert cold["x-kvatlas-cached-tokens"] == "0"
        fleet.settle()
        reply = {"role": "assistant", "content": first.choices[0].message.content}
        warm, stream = envoy.chat([*messages, reply, *user("Go on.")], **USAGE)
        usage = list(stream)[-1].usage
        assert warm["x-kvatlas-node"] == cold["x-kvatlas-node"]
        assert len(seen_by(fleet, messages[0]["content"])) == 2
        assert int(warm["x-kvatlas-prompt-tokens"]) == usage.prompt_tokens
        assert (
            int(warm["x-kvatlas-cached-tokens"]) == usage.prompt_tokens_details.cached_tokens > 96
        )


def test_the_count_of_every_whole_response_reaches_the_server(fleet, envoy):
    before = reported(fleet)
    for _ in range(10):
        envoy.chat(new_text(), max_tokens=1)
    wait_until(lambda: reported(fleet) == before + 10)


@pytest.mark.parametrize("stream", [False, True])
def test_a_body_of_three_megabytes_arrives_whole(fleet, envoy, stream):
    text = " ".join([new_text(1), *(f"é{n}".ljust(3000, "x") for n in range(1000))])
    headers, answer = envoy.chat(text, stream=stream, max_tokens=3)
    assert list(answer) if stream else answer.choices[0].message.content
    assert fleet.engine_of(headers["x-kvatlas-node"]).completions[-1].body["messages"] == user(text)


@every_mode
def test_a_booking_lasts_until_the_caller_hangs_up(fleet, envoy):
    aborts = sum(engine.aborts for engine in fleet.engines)
    _, stream = envoy.chat(
        new_text(), stream=True, max_tokens=30_000, extra_body={"ignore_eos": True}
    )
    for _ in range(20):
        next(stream)
    assert bookings(fleet) == 1
    if envoy.mode != "unobserved":  # the first token was reported
        wait_until(lambda: not any(node.queued_tokens for node in fleet.client.nodes()))
        assert bookings(fleet) == 1
    stream.close()
    wait_until(lambda: bookings(fleet) == 0)
    wait_until(lambda: sum(engine.aborts for engine in fleet.engines) == aborts + 1)


@every_mode
async def test_a_hundred_streams_at_once_arrive_byte_for_byte(envoy, monkeypatch):
    sent, write = defaultdict(bytes), web.StreamResponse.write

    async def noting(response, data):
        sent[response._req.headers["x-stream"]] += data
        await write(response, data)

    async def receive(name):
        body = {"model": "sim", "messages": user(new_text(5)), "stream": True}
        body |= {"max_tokens": 30, "ignore_eos": True}
        async with session.post(envoy.url + CHAT, json=body, headers={"x-stream": name}) as reply:
            assert "x-kvatlas-node" in reply.headers
            return name, await reply.read()

    monkeypatch.setattr(web.StreamResponse, "write", noting)
    async with aiohttp.ClientSession() as session:
        received = dict(await asyncio.gather(*map(receive, map(str, range(100)))))
    assert received == sent
    assert all(content.count(b"data: ") > 30 for content in received.values())


def test_a_caller_chooses_neither_the_engine_nor_its_rank(fleet, envoy):
    text = new_text()
    warm = fleet.engine_of(envoy.chat(text)[0]["x-kvatlas-node"])
    fleet.settle()
    (other,) = [address_of(engine) for engine in fleet.engines if engine is not warm]
    steering = {DESTINATION: other, "x-prefiller-host-port": other, "x-data-parallel-rank": "7"}
    envoy.chat(text, headers=steering)
    _, second = [seen for seen in warm.completions if text in json.dumps(seen.body)]
    assert not {"x-prefiller-host-port", "x-data-parallel-rank"} & set(
        map(str.lower, second.headers)
    )


def test_a_body_that_cannot_be_parsed_gets_the_engines_own_answer(fleet, envoy):
    before = sum(len(engine.completions) for engine in fleet.engines)
    through = fetch(envoy.url + CHAT, b'{"model": "sim", "messages": [')
    assert sum(len(engine.completions) for engine in fleet.engines) == before + 1
    assert through == fetch(fleet.engines[0].url + CHAT, b'{"model": "sim", "messages": [')


def test_other_routes_and_errors(fleet, envoy):
    assert [model.id for model in envoy.openai.models.list()] == ["poet", "sim"]
    assert envoy.openai.models.retrieve("poet").id == "poet"
    assert envoy.openai.embeddings.create(model="sim", input="a b").data
    for _ in range(4):
        stored = envoy.openai.responses.create(model="sim", input=new_text())
        assert envoy.openai.responses.retrieve(stored.id).output_text == stored.output_text
    message = {"model": "sim", "max_tokens": 2, "messages": user("Hello")}
    assert json.loads(fetch(f"{envoy.url}/v1/messages?beta=true", message)[1])["content"]
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        envoy.chat("Hello", model="absent")
    with failing(fleet.engines, CHAT, 400), pytest.raises(openai.BadRequestError, match="as told"):
        envoy.chat("Hello")
