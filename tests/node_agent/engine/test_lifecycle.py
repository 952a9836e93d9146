"""What a real agent learns of an engine, as a router sees it through a real server."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
from grpc import RpcError

from kvatlas import NoEligibleNodeError, NotFoundError
from kvatlas_proto.v1.router_pb2 import ListNodesRequest, OverlapRequest
from kvatlas_proto.v1.router_pb2_grpc import RouterStub
from tests.node_agent.rig import chain, prompt
from tests.support.cluster import Cluster, call
from tests.support.engines import Fleet
from tests.support.processes import run_kvatlas, wait_until
from tests.support.publisher import CLEARED
from tests.support.scripted import ScriptedPool, cards, connector


def check_every_name(pool, client):
    """Of a pool with `a`, which serves m and m-latest and holds a prompt."""
    assert client.overlap("m-latest", prompt(5))["a"].cached_tokens == 64
    with client.place("m-latest", prompt(5)) as placement:
        assert (placement.node, placement.engine, placement.fields) == ("a", "vllm", {})
        pool.wait("a", bookings=1)
    pool.wait("a", bookings=0)
    assert "a" in [status.node for status in client.nodes("m-latest")]
    with pytest.raises(NotFoundError):
        client.place("m-oldest", prompt(5))


def test_any_served_name_finds_the_pool_even_without_a_server(pool, server):
    a, b = pool.engine("m", "m-latest"), pool.engine("m")
    a.send(chain(1, 4))
    pool.attach(a=a, b=b)
    pool.wait("a", engine_sequence=0, served_names=("m", "m-latest"), engine="vllm")
    pool.wait("b", state="ready")
    check_every_name(pool, pool.client)
    with pool.client.place("m-latest", prompt(5), nodes=["b"]) as placement:
        assert placement.fields == {"model": "m"}

    mark = wait_until(lambda: pool.client.invalidation_mark("m-latest"))
    done = run_kvatlas(
        "version", "invalidate", "--model", "m", "--adapter", "x", "--server", server.address
    )
    assert done.returncode == 0, done.stderr
    wait_until(lambda: pool.client.invalidation_mark("m-latest") not in (mark, None))

    server.kill()
    with pool.client.place("m-latest", prompt(5), nodes=["b"]) as placement:
        assert (placement.degraded, placement.fields) == (True, {"model": "m"})


def test_every_server_of_a_cluster_knows_every_name(processes):
    cluster = Cluster(processes)
    pool = ScriptedPool(processes, ",".join(cluster.addresses))
    engine = pool.engine("m", "m-latest")
    engine.send(chain(1, 4))
    pool.attach(a=engine)
    pool.wait("a", engine_sequence=0, state="ready")
    cluster.wait_for_homes("m")
    for server in cluster.servers:
        request = OverlapRequest(model="m-latest", prompt={"tokens": prompt(5)})
        answer = wait_until(partial(call, server, RouterStub, "Overlap", request), 20, RpcError)
        assert [node.node for node in answer.nodes] == ["a"]
    check_every_name(pool, pool.client)


def test_a_prompt_goes_only_where_it_fits_even_without_a_server(pool, server):
    small, large = pool.engine(context=4096), pool.engine(context=131_072)
    small.send(chain(1, 200))
    pool.attach(small=small, large=large)
    pool.wait("small", engine_sequence=0, context_tokens=4096)
    pool.wait("large", state="ready", context_tokens=131_072)

    def nodes_for(tokens):
        prompts = ([seed, *range(1, tokens)] for seed in range(16))
        with ExitStack() as stack:
            return {stack.enter_context(pool.client.place("m", p)).node for p in prompts}

    def check():
        assert nodes_for(4095) == {"small", "large"}
        assert nodes_for(4096) == nodes_for(6000) == nodes_for(140_000) == {"large"}

    check()
    with pytest.raises(NoEligibleNodeError, match="1 with a context of only 4,096 tokens"):
        pool.client.place("m", range(6000), nodes=["small"])
    wait_until(lambda: pool.client.watch_nodes().pools["m"].context_sizes == [4096, 131_072])
    server.kill()
    check()


def test_the_rank_header_counts_the_ranks_behind_one_url(pool):
    pool.attach(n=pool.engine(ranks=(4, 5)), lone=pool.engine(ranks=(3,)))
    for node, header in ("n-dp4", "0"), ("n-dp5", "1"), ("lone", None):
        pool.wait(node, state="ready")
        with pool.client.place("m", prompt(2), nodes=[node]) as placement:
            assert placement.headers.get("X-data-parallel-rank") == header


ASLEEP = 'vllm:engine_sleep_state{engine="0",sleep_state="awake"} %s\n'
HALTS = {
    "by-gauge": ("/metrics", ASLEEP % "0.0", ASLEEP % "1.0", "is asleep"),
    "asleep": ("/is_sleeping", {"is_sleeping": True}, {"is_sleeping": False}, "or paused"),
    "paused": ("/is_paused", {"is_paused": True}, {"is_paused": False}, "is paused"),
    "sglang": ("/ready", 503, 200, "is paused"),
}


def test_an_engine_that_is_asleep_or_paused_takes_no_traffic(pool):
    engines = {node: pool.sglang() if node == "sglang" else pool.engine() for node in HALTS}
    for node, (route, halted, _, _) in HALTS.items():
        engines[node].routes[route] = halted
    pool.attach(**engines)
    for node, (*_, reason) in HALTS.items():
        pool.wait(node, reason, state="down")
    with pytest.raises(NoEligibleNodeError):
        pool.client.place("m", prompt(2))
    for node, (route, _, running, _) in HALTS.items():
        engines[node].routes[route] = running
    for node in HALTS:
        pool.wait(node, state="ready")


def test_a_rank_whose_socket_is_not_heard_says_what_to_set(pool):
    engine = pool.engine(ranks=(0, 1))
    engine.publishers[1].stop()
    source = engine.routes["/kv_event_sources"][1]
    source["endpoint"] = source["endpoint"].replace("127.0.0.1", "*")  # on whichever host it runs
    pool.attach(n=engine)
    pool.wait("n", state="ready")
    pool.wait("n-dp1", "with --rank-host", state="incomplete")
    engine.publishers[1].start()
    pool.wait("n-dp1", state="ready")


def test_an_adapter_that_is_unloaded_and_loaded_again_loses_its_claims(pool):
    engine = pool.engine()
    loaded = engine.routes["/v1/models"] = cards("m", adapters={"sql": "/adapters/sql"})
    engine.send(chain(1, 4, lora_name="sql"), chain(1, 4, 500))
    pool.attach(n=engine)
    pool.wait("n", adapters=("sql",), blocks=8)
    engine.routes["/v1/models"] = cards("m")
    pool.wait("n", adapters=())
    engine.routes["/v1/models"] = loaded
    pool.wait("n", adapters=("sql",), blocks=4)
    assert (pool.cached(prompt(5), lora="sql"), pool.cached(prompt(5, 500))) == (
        {"n": 0},
        {"n": 64},
    )


def test_a_flush_that_cannot_reach_a_tier_leaves_the_node_out(pool, server):
    engines = {"plain": pool.engine(), "tiered": pool.engine()}
    for engine in engines.values():
        engine.routes["/reset_prefix_cache"] = {"success": True}
        engine.routes["/weight_info"] = {"weight_version": "v1"}
        engine.send(chain(1, 4))
    tiers = {"secondary_tiers": [{"type": "fs", "root_dir": "/mnt/kv"}]}
    engines["tiered"].routes["/server_info"] = connector("OffloadingConnector", tiers)
    pool.attach("--flush-on-change", **engines)
    for node, engine in engines.items():
        pool.wait(node, version="v1", blocks=4)
        engine.routes["/weight_info"] = {"weight_version": "v2"}
    wait_until(lambda: "/reset_prefix_cache" in engines["tiered"].asked)
    engines["tiered"].send(CLEARED)
    pool.wait("plain", version="v2", state="ready")
    pool.wait("tiered", "its fs tier at /mnt/kv may keep", state="stale", engine_sequence=1)

    move = "version", "move", "v2", "--model", "m", "--node", "tiered", "--flushed"
    done = run_kvatlas(*move, "--server", server.address)
    assert done.returncode == 0, done.stderr
    pool.wait("tiered", state="ready")


@pytest.mark.parametrize(("dialect", "usual"), [("vllm", "0.32.0"), ("sglang", "1.0.1")])
def test_an_engines_release_is_read_again_after_it_restarts(processes, dialect, usual):
    with Fleet(processes, 1, dialect=dialect) as fleet:
        (engine,) = fleet.engines

        def releases():
            listed = call(fleet.server, RouterStub, "ListNodes", ListNodesRequest())
            return [node.engine.release for node in listed.nodes]

        assert releases() == [usual]
        for release in "9.9.9", None:
            engine.stop()
            engine.settings = replace(engine.settings, release=release)
            engine.start()
            wait_until(lambda told=release or "": releases() == [told], retry_on=RpcError)


def test_an_engine_that_comes_back_unusable_gets_no_requests_for_its_old_model(processes):
    with Fleet(processes, 1, dialect="sglang") as fleet:
        (engine,) = fleet.engines
        before = engine.settings
        engine.stop()
        engine.settings = replace(before, model="another", events=None)
        engine.start()
        wait_until(lambda: "publishes no KV events" in fleet.client.nodes()[0].reason)
        with pytest.raises(NoEligibleNodeError):
            fleet.client.place("sim", prompt(2))
        engine.stop()
        engine.settings = before
        engine.start()
        wait_until(lambda: fleet.client.nodes()[0].state == "ready")
