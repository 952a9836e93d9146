"""What the pipeline tells the server and does on its advice, with a stand-in for the client."""

import asyncio
from types import SimpleNamespace

import pytest

from kvatlas import Placement
from kvatlas_engines.requests import CHAT
from kvatlas_gateway.metrics import GatewayMetrics
from kvatlas_proto.v1.router_pb2 import PlaceRequest, PlaceResponse
from kvatlas_routing.engine_client import EngineClient, open_session
from kvatlas_routing.errors import ApiError
from kvatlas_routing.pipeline import Pipeline, PipelineSettings
from kvatlas_routing.prestaging import Budget
from kvatlas_routing.request import ApiRequest
from tests.gateway.rig import new_text, user
from tests.routing.rig import listing
from tests.support.engines import SimulatedEngine
from tests.support.processes import wait_until


@pytest.fixture
def engine():
    with SimulatedEngine(events=None, replay=None, ranks=2, adapters=("poet",)) as started:
        yield started


@pytest.fixture
async def rig(engine):
    def target(rank):
        return {
            "node": f"rank{rank}",
            "endpoint": engine.url,
            "local_rank": rank,
            "engine_kind": "vllm",
        }

    async def place(model, tokens, session, **_):
        rig.placed.append((list(tokens), session))
        hint = {"target": target(1), "tokens": 64} if rig.hints else None
        response = PlaceResponse(target=target(0), prestage=hint)
        request = PlaceRequest(model=model, prompt={"lora": "poet"})
        return Placement(request, response, rig.reports.append)

    def watch_nodes():
        node = {"node": "rank0", "endpoint": engine.url, "engine": {"kind": "vllm"}}
        return listing(
            node
            | {"model": "sim", "serving": True, "adapters": ["poet"], "state": "NODE_STATE_READY"}
        )

    async def serve(**body):
        async def relay(*_):
            pass

        body = {"model": "poet", "messages": user(text)} | body
        await pipeline.serve(
            ApiRequest(path=CHAT, body=body, pool="sim", lora="poet", salt="s"), relay
        )
        reports, rig.reports = rig.reports, []
        return reports

    text = new_text()
    async with open_session() as session:
        atlas, metrics = SimpleNamespace(place=place, watch_nodes=watch_nodes), GatewayMetrics()
        atlas.digest_parts = lambda *parts, **_: None
        engines = EngineClient(session, lambda _: {}, 60)
        pipeline = Pipeline(PipelineSettings(prestage_tokens_per_s=0.01), atlas, engines, metrics)
        rig = SimpleNamespace(serve=serve, reports=[], hints=False, metrics=metrics, text=text)
        rig.placed = []
        yield rig
        await pipeline.close()


async def test_a_stream_reports_its_first_token_and_then_the_engines_count(rig):
    (whole,) = await rig.serve()
    first, last = await rig.serve(stream=True)
    assert whole.finish.HasField("cached_tokens")
    assert first.first_token.elapsed_ms > 0
    assert last.finish.cached_tokens == 96


async def test_no_count_is_reported_that_would_mislead_the_audit(rig, engine):
    (logprobs,) = await rig.serve(prompt_logprobs=1)
    engine.failures["/tokenize"] = 500
    (untokenized,) = await rig.serve()
    for report in (logprobs, untokenized):
        assert report.HasField("finish")
        assert not report.finish.HasField("cached_tokens")


async def test_a_hint_warms_its_node_for_that_adapter_and_salt_within_the_budget(rig, engine):
    rig.hints = True
    await rig.serve()
    await asyncio.to_thread(
        wait_until, lambda: b'result="sent"} 1.0' in asyncio.run(rig.metrics.page())
    )
    await rig.serve()
    assert b'result="over_budget"} 1.0' in await rig.metrics.page()
    (staged,) = (seen.body for seen in engine.completions if "prompt" in seen.body)
    assert staged["max_tokens"] == 1
    tokens = engine.post("/tokenize", {"messages": user(rig.text)})["tokens"]
    assert engine.prefill(tokens, rank=1, model="poet", cache_salt="s") == 64


def test_the_budget_holds_its_rate_and_zero_allows_nothing():
    budget = Budget(100, now=0)
    spent = sum(5000 for second in range(1000) if budget.spend(5000, now=second))
    assert 100_000 <= spent <= 106_000
    assert not Budget(0, now=0).spend(1, now=100)


async def test_a_chat_with_media_is_placed_by_its_opening_and_is_no_mismatch(rig):
    system = [{"role": "system", "content": new_text()}]
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    first = system + user([image, {"type": "text", "text": rig.text}])
    second = [*first, {"role": "assistant", "content": "a cat"}, *user("and?")]
    for messages in (first, second):
        (report,) = await rig.serve(messages=messages)
        assert not report.finish.HasField("cached_tokens")
    (tokens, session), again = rig.placed
    assert 100 < len(tokens) < 130
    assert session
    assert again == (tokens, session)


async def test_a_refused_request_is_reported_as_failed(rig, engine):
    assert not (await rig.serve())[-1].finish.failed
    engine.failures[CHAT] = 400
    with pytest.raises(ApiError):
        await rig.serve()
    assert [report.finish.failed for report in rig.reports] == [True]
