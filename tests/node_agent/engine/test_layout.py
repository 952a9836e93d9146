import asyncio
import json
import logging
import socket

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvatlas import SetupError
from kvatlas_agent.config import AgentConfig, EngineConfig
from kvatlas_agent.engine import http
from kvatlas_agent.engine.http import EngineHttp
from kvatlas_agent.engine.layout import Side, Source, discover
from kvatlas_agent.engine.scrape import read_metrics
from kvatlas_engines import adapter_for
from kvatlas_engines.discovery import EngineError
from kvatlas_proto.v1.types_pb2 import Engine
from tests.node_agent import captures
from tests.support.scripted import cards, connector

VLLM, SGLANG = adapter_for("vllm"), adapter_for("sglang")
SGLANG_MODELS = {"data": [{"id": "qwen", "owned_by": "sglang"}]}
SGLANG_METRICS = b"""\
sglang:num_running_reqs{dp_rank="0",tp_rank="0",priority=""} 5.0
sglang:num_running_reqs{dp_rank="0",tp_rank="0",priority="1"} 2.0
sglang:num_running_reqs{dp_rank="0",tp_rank="1",priority=""} 5.0
sglang:num_running_reqs{dp_rank="1",tp_rank="0",priority=""} 1.0
sglang:num_running_reqs_offline_batch{dp_rank="1"} 90.0
sglang:num_queue_reqs{dp_rank="1"} 3.0
sglang:token_usage{dp_rank="0"} NaN
sglang:token_usage{dp_rank="1"} 0.5
sglang:max_total_num_tokens{dp_rank="1"} 1e+06
"""


def recorded(name):
    return json.loads(captures.read(f"vllm-0.32.0-{name}.json"))


class FakeEngine:
    """Answers each route in `routes` with its JSON, or with its status if it is a number."""

    def __init__(self):
        self.routes = {"/health": 200, "/v1/models": recorded("models")}
        self.api_key = None
        self.seen = []

    async def answer(self, request):
        self.seen.append(request.path_qs)
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.Response(status=401)
        answer = self.routes.get(request.path, 404)
        if callable(answer):
            answer = await answer()
        return web.Response(status=answer) if isinstance(answer, int) else web.json_response(answer)

    async def discover(self, given=None, **settings):
        engine = EngineConfig(url=self.url, **given or {})
        config = AgentConfig(servers=[], engines=[engine], **settings)
        return await discover(
            EngineHttp(self.session, self.url, config.engine_headers), config, engine
        )


@pytest.fixture
async def engine():
    fake, app = FakeEngine(), web.Application()
    app.router.add_route("*", "/{route:.*}", fake.answer)
    async with TestServer(app) as server, aiohttp.ClientSession() as fake.session:
        fake.url = str(server.make_url("/"))
        fake.http = EngineHttp(fake.session, fake.url, lambda admin: {})
        yield fake


async def test_a_recorded_vllm_connects_so_the_agent_binds(engine):
    engine.routes["/kv_event_sources"] = recorded("kv_event_sources")
    layout = await engine.discover()
    assert layout.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert layout.sources == (
        Source("tcp://127.0.0.1:18001", Side.BIND_IF_FREE, "tcp://127.0.0.1:18002", 0),
    )


async def test_the_agent_says_what_it_waits_for_while_vllm_surveys_its_system(
    engine, caplog, monkeypatch
):
    async def survey():
        while "to answer /server_info" not in caplog.text:
            await asyncio.sleep(0.01)
        return 404

    monkeypatch.setattr(http, "_SLOW_S", 0)
    caplog.set_level(logging.INFO, http.__name__)
    engine.routes |= {"/kv_event_sources": recorded("kv_event_sources"), "/server_info": survey}
    async with asyncio.timeout(30):
        assert (await engine.discover()).sources


async def test_each_rank_of_a_vllm_that_binds_is_reached_at_its_host(engine):
    base = recorded("kv_event_sources")["0"]
    engine.routes["/kv_event_sources"] = {
        rank: base | {"endpoint": f"tcp://*:{5557 + rank}", "replay_endpoint": None}
        for rank in (0, 1)
    }
    assert (await engine.discover()).sources == (
        Source("tcp://127.0.0.1:5557", Side.CONNECT, None, 0),
        Source("tcp://127.0.0.1:5558", Side.CONNECT, None, 1),
    )


@pytest.mark.parametrize(
    ("endpoint", "second", "side"),
    [
        ("tcp://*:5557", "tcp://127.0.0.1:5558", Side.CONNECT),
        ("tcp://0.0.0.0:5557", "tcp://127.0.0.1:5558", Side.CONNECT),
        ("tcp://127.0.0.1:5557", "tcp://127.0.0.1:5558", Side.BIND_IF_FREE),
        ("ipc:///run/kv", "ipc:///run/kv_dp1", Side.CONNECT),
    ],
)
async def test_sglang_ranks_follow_from_its_base_endpoints(engine, endpoint, second, side):
    publisher = {"publisher": "zmq", "endpoint": endpoint, "replay_endpoint": "tcp://*:6000"}
    engine.routes["/v1/models"] = SGLANG_MODELS
    engine.routes["/server_info"] = {
        "kv_events_config": json.dumps(publisher),
        "kv_events": {"endpoint_port_base": 5557, "dp_size": 2},
        "disaggregation_mode": "prefill",
    }
    layout = await engine.discover()
    assert (layout.model, layout.role) == ("qwen", "prefill")
    assert layout.sources[1] == Source(second, side, "tcp://127.0.0.1:6001", 1)


async def test_sglangs_description_of_its_publisher_is_enough(engine):
    engine.routes["/v1/models"] = SGLANG_MODELS
    engine.routes["/server_info"] = {"kv_events": {"endpoint_host": "*", "endpoint_port_base": 7}}
    assert (await engine.discover()).sources == (
        Source("tcp://127.0.0.1:7", Side.CONNECT, None, 0),
    )


async def test_a_vllm_tells_its_kind_names_and_context(engine):
    engine.routes["/kv_event_sources"] = recorded("kv_event_sources")
    (card,) = recorded("models")["data"]
    engine.routes["/v1/models"] = {"data": [card | {"id": "m"}, card | {"id": "m-latest"}]}
    layout = await engine.discover()
    assert layout.model == "m"
    assert layout.engine == Engine(
        kind="vllm", served_names=["m", "m-latest"], context_tokens=2048, tokenizer=card["root"]
    )


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ({}, {}),
        ({"radix_eviction_policy": "priority"}, {"eviction": "EVICTION_PRIORITY"}),
        (
            {"radix_eviction_policy": "priority", "enable_priority_scheduling": True},
            {"eviction": "EVICTION_PRIORITY_SCHEDULED"},
        ),
        ({"enable_priority_scheduling": True}, {}),
        ({"disaggregation_mode": "prefill"}, {"bootstrap_port": 8998}),
        ({"max_req_len": 500}, {"context_tokens": 500}),
    ],
)
async def test_an_sglang_is_described_as_it_started_though_its_model_was_renamed(
    engine, flags, told
):
    engine.routes["/v1/models"] = cards("/weights/step-2", context=1024, owner="sglang")
    engine.routes["/server_info"] = flags | {
        "kv_events": {"endpoint_port_base": 7},
        "served_model_name": "qwen",
        "disaggregation_bootstrap_port": 8998,
    }
    layout = await engine.discover()
    assert layout.model == "qwen"
    layout.engine.ClearField("open_event_sockets")
    assert layout.engine == Engine(
        kind="sglang", served_names=["qwen"], **{"context_tokens": 1024} | told
    )


async def test_ranks_are_reached_at_the_hosts_that_share_them(engine):
    engine.routes["/v1/models"] = SGLANG_MODELS
    publisher = {"publisher": "zmq", "endpoint": "tcp://*:5557"}
    engine.routes["/server_info"] = {"kv_events_config": publisher, "attn_dp_size": 4}
    layout = await engine.discover(rank_hosts=("gpu-1", "gpu-2"))
    places = "gpu-1:5557", "gpu-1:5558", "gpu-2:5559", "gpu-2:5560"
    assert [source.events for source in layout.sources] == [f"tcp://{place}" for place in places]
    with pytest.raises(SetupError, match="3 hosts cannot share 4 ranks"):
        await engine.discover(rank_hosts=("a", "b", "c"))


def file_tier(**tier):
    return connector("OffloadingConnector", {"secondary_tiers": [{"type": "fs"} | tier]})


def hicache(options):
    storage = {"hicache_storage_backend_extra_config": json.dumps(options)}
    return {"kv_events": {"endpoint_port_base": 7}, "hicache_storage_backend": "mooncake"} | storage


async def test_engines_share_a_store_only_where_their_settings_show_it(engine, monkeypatch):
    async def store(info, host="gpu-1"):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        engine.routes["/server_info"] = info
        is_vllm = "vllm_config" in info
        engine.routes["/v1/models"] = recorded("models") if is_vllm else SGLANG_MODELS
        engine.routes["/kv_event_sources"] = recorded("kv_event_sources") if is_vllm else 404
        tiers = (await engine.discover()).tiers
        assert tiers.lasting
        return tiers.shared_store

    everywhere = [
        file_tier(root_dir="/mnt/a", locality="REMOTE"),
        file_tier(root_dir="/mnt/b", locality="REMOTE"),
        connector("LMCacheConnectorV1", {"lmcache.remote_url": "redis://:password@kv"}),
        hicache({"master_server_address": "10.0.0.9:50051"}),
    ]
    names = [await store(info) for info in everywhere]
    assert names == [await store(info, "gpu-2") for info in everywhere]
    assert len(set(names) - {""}) == len(names)
    assert "password" not in str(names)
    on_its_host = connector("LMCacheMPConnector", {})
    assert await store(on_its_host) != await store(on_its_host, "gpu-2")
    for unshown in (
        file_tier(root_dir="/mnt/a"),
        connector("MooncakeStoreConnector", {}),
        hicache({}),
    ):
        assert not await store(unshown)


async def test_flags_come_before_discovery(engine):
    engine.routes["/kv_event_sources"] = recorded("kv_event_sources")
    layout = await engine.discover({"events": "ipc://x"}, model="mine", role="decode")
    assert (layout.model, layout.role) == ("mine", "decode")
    assert layout.sources == (Source("ipc://x", Side.CONNECT, "tcp://127.0.0.1:18002"),)


@pytest.mark.parametrize(
    ("routes", "advice"),
    [
        ({"/kv_event_sources": {}}, "--kv-events-config .*enable_kv_cache_events.*other ports"),
        (
            {"/v1/models": SGLANG_MODELS, "/server_info": {"kv_events": None}},
            """--kv-events-config '{"publisher""",
        ),
        ({}, "in the --events and --replay of"),
        ({"/v1/models": ["nonsense"]}, "give --model"),
    ],
)
async def test_an_engine_that_is_not_set_up_gets_the_flag_to_set(engine, routes, advice):
    engine.routes |= routes
    with pytest.raises(SetupError, match=advice):
        await engine.discover()


async def test_an_engine_that_is_still_loading_is_no_mistake(engine):
    engine.routes["/health"] = 503
    with pytest.raises(EngineError, match="503"):
        await engine.discover()


async def test_the_api_key_is_sent_and_its_lack_is_named(engine):
    engine.routes["/kv_event_sources"], engine.api_key = recorded("kv_event_sources"), "k"
    assert await engine.discover(engine_api_key="k")
    with pytest.raises(SetupError, match="KVATLAS_ENGINE_API_KEY"):
        await engine.discover()


async def test_adapters_are_known_only_where_the_engine_lists_them(engine):
    engine.http.meet(VLLM)
    assert (await engine.http.models()).adapters == ()
    engine.routes["/v1/models"]["data"].insert(0, {"id": "sql", "parent": "base"})
    models = await engine.http.models()
    assert (models.names, models.adapters) == (("HuggingFaceTB/SmolLM2-135M-Instruct",), ("sql",))
    engine.routes["/v1/models"] = SGLANG_MODELS
    engine.http.meet(SGLANG)
    assert (await engine.http.models()).adapters is None


@pytest.mark.parametrize(("adapter", "route"), [(VLLM, "/weight_info"), (SGLANG, "/model_info")])
async def test_the_weight_version_is_read_from_either_engine(engine, adapter, route):
    engine.routes[route] = {"weight_version": "v7"}
    assert (await adapter.live_settings(engine.http)).weight_version == "v7"


async def test_a_flush_counts_only_if_the_engine_reports_success(engine):
    with pytest.raises(EngineError, match="VLLM_SERVER_DEV_MODE"):
        await VLLM.flush(engine.http)
    engine.routes["/flush_cache"] = 400
    with pytest.raises(EngineError, match="400"):
        await SGLANG.flush(engine.http)
    engine.routes["/reset_prefix_cache"] = {"success": False}
    with pytest.raises(EngineError, match="success"):
        await VLLM.flush(engine.http)
    engine.routes["/reset_prefix_cache"] = {"success": True}
    await VLLM.flush(engine.http)
    assert engine.seen[-1] == "/reset_prefix_cache?reset_external=true"


def test_a_recorded_scrape_gives_load_capacity_and_identity():
    loads, process = read_metrics(captures.read("vllm-0.32.0-metrics.txt"), VLLM)
    assert (loads[0].running, loads[0].waiting, loads[0].capacity_tokens) == (1, 0, 2560)
    assert loads[0].kv_usage == pytest.approx(0.1519, abs=1e-4)
    assert process == "1798176315.84"


def test_sglangs_repeated_gauges_count_once_for_each_rank():
    loads, _ = read_metrics(SGLANG_METRICS, SGLANG)
    seen = {
        rank: (x.running, x.waiting, x.kv_usage, x.capacity_tokens) for rank, x in loads.items()
    }
    assert seen == {0: (5, 0, 0, 0), 1: (1, 3, 0.5, 10**6)}


def test_a_page_without_the_gauges_gives_no_load():
    assert read_metrics(b"<html>\nvllm:num_requests_running soon\n", VLLM) == ({}, None)


def test_defaults_tell_engines_and_hosts_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("socket.gethostname", lambda: "gpu-3")
    urls = "http://localhost:8000", "http://127.0.0.1:8001/", "http://10.0.0.5:8000/v1"
    configs = [AgentConfig(servers=[], engines=[EngineConfig(url=url)]) for url in urls]
    assert [c.engines[0].node_id for c in configs] == ["gpu-3:8000", "gpu-3:8001", "10.0.0.5:8000"]
    assert configs[0].data_path == tmp_path / "kvatlas/agent/gpu-3_8000"


@pytest.mark.parametrize("endpoint", ["127.0.0.1:5557", "tcp://host:99999", "tcp://host:0"])
def test_a_malformed_socket_address_is_refused(endpoint):
    with pytest.raises(SetupError, match="tcp://HOST:PORT"):
        EngineConfig(events=endpoint)


@pytest.mark.parametrize(
    ("events", "replay", "rank_hosts", "is_open"),
    [
        ("tcp://127.0.0.1:1", "tcp://localhost:2", (), False),
        ("ipc:///run/kv", None, (), False),
        ("tcp://*:1", "tcp://127.0.0.1:2", (), True),
        ("tcp://127.0.0.1:1", "tcp://[::]:2", (), True),
        ("tcp://0.0.0.0:1", None, (), True),
        (f"tcp://{socket.gethostname()}:1", None, (), True),
        ("tcp://*:1", "tcp://*:2", ("another-host",), False),
        ("tcp://another-host:1", None, (), False),
    ],
)
async def test_sockets_beyond_loopback_are_needed_only_by_another_host(
    engine, events, replay, rank_hosts, is_open
):
    source = {"publisher": "zmq", "endpoint": events, "replay_endpoint": replay}
    engine.routes["/kv_event_sources"] = {0: source}
    assert (await engine.discover(rank_hosts=rank_hosts)).engine.open_event_sockets is is_open


def test_a_loopback_url_is_not_advertised_to_a_server_on_another_host_unasked():
    url = "http://127.0.0.1:8000"
    with pytest.raises(SetupError, match="--advertise-url"):
        AgentConfig(servers=["another-host:7400"], engines=[EngineConfig(url=url)])
    AgentConfig(servers=["another-host:7400"], engines=[EngineConfig(url=url, advertise_url=url)])


async def test_vllms_rust_front_end_is_recognized(engine):
    engine.routes["/v1/models"] = cards("m", owner="vllm-frontend-rs")
    engine.routes["/kv_event_sources"] = recorded("kv_event_sources")
    assert (await engine.discover()).engine.kind == "vllm"


async def test_an_engine_of_an_unknown_kind_is_not_read_as_another_unless_we_are_told(engine):
    engine.routes["/v1/models"] = cards("m", owner="tensorrt_llm")
    engine.routes["/server_info"] = {"kv_events": {"endpoint_port_base": 7}}
    with pytest.raises(SetupError, match=r"unknown kind .*tensorrt_llm.*--engine-kind"):
        await engine.discover()
    assert (await engine.discover(engine_kind="sglang")).engine.kind == "sglang"
