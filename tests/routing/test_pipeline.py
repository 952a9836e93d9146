"""What is sent for a placement and reported about it, with a stand-in for the client."""

import asyncio
import json

import pytest

from kvatlas import OverloadedError
from kvatlas_engines.requests import CHAT, MESSAGES, RESPONSES, TEXT
from kvatlas_routing.apis import APIS
from kvatlas_routing.engine_client import outage
from kvatlas_routing.errors import ApiError
from kvatlas_routing.request import Caller
from tests.routing.rig import Rig

JSON_ROUTES = [path for path in APIS if not path.startswith("/v1/audio/")]


@pytest.fixture
def rig():
    return Rig()


def events(*objects):
    return b"".join(b"data: %b\n\n" % json.dumps(each).encode() for each in objects)


def respond(exchange, status, content):
    exchange.begin(status, {})
    exchange.feed(content)
    exchange.end()


@pytest.mark.parametrize("path", JSON_ROUTES)
async def test_each_targets_fields_replace_the_callers_on_every_route(rig, path):
    rig.engine = "sglang" if path == MESSAGES else "vllm"
    exchange = await rig.exchange(path, priority=-99, data_parallel_rank=5)
    _, headers, content = exchange.outbound()
    assert headers.pop("x-override-priority", None) == ("7" if path == MESSAGES else None)
    assert (headers, json.loads(content)["priority"]) == ({"X-data-parallel-rank": "1"}, 7)
    assert "data_parallel_rank" not in json.loads(content)
    respond(exchange, 500, b"")
    assert exchange.fall_back()
    _, headers, content = exchange.outbound()
    assert headers.pop("x-override-priority", None) == ("8" if path == MESSAGES else None)
    assert (headers, json.loads(content)["priority"]) == ({}, 8)
    assert json.loads(content).get("model", "n") == "n"


@pytest.mark.parametrize(
    ("status", "content", "culprit"),
    [
        (500, b"", "a"),
        (200, events({"choices": [1]}), "a"),
        (200, events({"choices": [1]}, {"error": {"message": "lost", "code": 500}}), "a"),
        (200, events({"error": {"message": "too long", "code": 400}}), ""),
        (400, b"", ""),
        (415, b"", ""),
        (501, b"", ""),
    ],
)
async def test_only_a_nodes_own_failure_is_held_against_it(rig, status, content, culprit):
    async with rig.reported(stream=True) as exchange:
        respond(exchange, status, content)
    finish = rig.reports[-1].finish
    assert (finish.failed_node, finish.cancelled) == (culprit, not culprit)


@pytest.mark.parametrize(
    ("failure", "culprit"), [(TimeoutError(), "a"), (OSError(104, ""), "a"), (OSError(24, ""), "")]
)
async def test_a_broken_connection_is_the_nodes_fault_unless_we_lack_files(rig, failure, culprit):
    async with rig.reported() as exchange:
        exchange.fail(outage("a", failure))
    assert rig.reports[-1].finish.failed_node == culprit


async def test_a_hang_up_and_a_missing_route_blame_nobody(rig):
    with pytest.raises(asyncio.CancelledError):
        async with rig.reported():
            raise asyncio.CancelledError
    async with rig.reported("/v1/embeddings") as exchange:
        respond(exchange, 404, b"")
        assert not exchange.fall_back()
    assert [report.finish.cancelled for report in rig.reports] == [True, True]


@pytest.mark.parametrize(
    ("path", "before", "first"),
    [
        (MESSAGES, ["ping", "message_start"], "content_block_delta"),
        (RESPONSES, ["response.created", "response.in_progress"], "response.output_text.delta"),
    ],
)
async def test_each_api_has_its_own_first_token(rig, path, before, first):
    exchange = await rig.exchange(path, stream=True)
    exchange.begin(200, {})
    sent = b": comment\n\n" + events(*({"type": kind} for kind in before))
    assert (exchange.feed(sent), rig.reports) == (sent, [])
    exchange.feed(events({"type": first}))
    assert [report.WhichOneof("event") for report in rig.reports] == ["first_token"]


@pytest.mark.parametrize(
    ("ran", "fields", "audited"),
    [
        (40, {}, True),
        (41, {}, False),
        (None, {}, False),
        (40, {"extra_key": "k"}, False),
        (40, {"content_parts": [{"type": "image_url"}]}, False),
        (40, {"sampling_params": {"skip_reading_prefix_cache": True}}, False),
        (40, {"sampling_params": {"extra_args": {"kv_transfer_params": {"a": 1}}}}, False),
    ],
)
async def test_only_a_count_about_the_tokens_placed_audits_the_index(rig, ran, fields, audited):
    usage = {"prompt_tokens": ran, "prompt_tokens_details": {"cached_tokens": 0}}
    async with rig.reported(**fields) as exchange:
        respond(exchange, 200, json.dumps({"usage": usage}).encode())
    assert rig.reports[-1].finish.HasField("cached_tokens") == audited


async def test_a_request_may_be_held_unless_it_runs_no_model(rig):
    await rig.exchange(caller=Caller("red", 3))
    assert [rig.options[name] for name in ("wait_s", "tenant", "priority")] == [60, "red", 3]
    await rig.exchange("/tokenize")
    assert rig.options["wait_s"] == 0


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_an_overloaded_pool_refuses_in_each_apis_shape(rig, path):
    rig.refusal = OverloadedError("busy", retry_after_s=2.1)
    with pytest.raises(ApiError) as refused:
        await rig.exchange(path)
    error = refused.value
    assert (error.status, error.headers) == (429, {"Retry-After": "3", "Retry-After-Ms": "2100"})
    body = json.loads(APIS[path].error_body(error))
    assert body["error"]["type"] == "rate_limit_error"
    assert ("type" in body) == (path == MESSAGES)


async def test_a_route_that_takes_no_salt_is_refused_to_tenants(rig):
    rig.engine = "sglang"
    await rig.exchange("/v1/score")
    with pytest.raises(ApiError, match="no cache salt"):
        await rig.exchange("/v1/score", Caller("red"))


@pytest.mark.parametrize("path", [RESPONSES, "/v1/rerank", "/v1/classify"])
async def test_sglangs_base_model_never_answers_for_an_adapter(rig, path):
    rig.engine = "sglang"
    await rig.exchange(path)
    with pytest.raises(ApiError, match="cannot run an adapter on SGLang"):
        await rig.exchange(path, model="sql")
    rig.other_engines = ["vllm"]
    await rig.exchange(path, model="sql")
    assert rig.options["nodes"] == {"vllm1"}


@pytest.mark.parametrize(
    ("path", "nodes"),
    [("/generate", {"sglang2"}), ("/inference/v1/generate", {"vllm0", "vllm1"}), (TEXT, None)],
)
async def test_a_route_goes_only_to_the_engines_that_have_it(rig, path, nodes):
    rig.other_engines = ["vllm", "sglang"]
    await rig.exchange(path, lora_path="sql")
    assert (rig.options["nodes"], rig.options["lora"]) == (nodes, "sql")
