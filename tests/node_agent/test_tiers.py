"""Slower tiers and shared stores, from real agents through real servers to a router."""

from kvatlas import KvatlasError
from kvatlas_proto.v1.admin_pb2 import ConfigurePoolRequest
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from tests.node_agent.mirror.test_offloads import TOKENS, chunks
from tests.node_agent.rig import chain
from tests.support.cluster import Cluster, call
from tests.support.processes import run_kvatlas, wait_until
from tests.support.publisher import stored
from tests.support.scripted import ScriptedPool, connector


def miss(pool, node):
    with pool.client.place("m", TOKENS, nodes=[node]) as placement:
        placement.finish(cached_tokens=0)


def test_a_tier_is_credited_with_whole_chunks_until_a_request_misses_them(pool):
    engine = pool.engine()
    engine.send(chain(1, 1, 5000), *chunks())
    pool.attach(n=engine)
    pool.wait("n", engine_sequence=0, state="ready")
    assert pool.client.overlap("m", TOKENS)["n"].cpu_tokens == 1024
    assert pool.cached(TOKENS[:700] + TOKENS) == pool.cached(TOKENS[:700]) == {"n": 512}
    assert pool.cached(TOKENS[:1024]) == {"n": 1008}  # all but the last token
    miss(pool, "n")
    wait_until(lambda: pool.cached(TOKENS) == {"n": 0})


def test_a_shared_store_is_one_cache_that_outlives_its_writer(pool, server):
    a, b, fresh, apart = (pool.engine() for _ in range(4))
    a.send(chain(1, 64), *chunks(0, 2))
    b.send(chain(1, 64), *chunks(2, 4), {"type": "BlockRemoved", "block_hashes": [1]})
    writer = pool.attach("--shared-store", "kv", a=a)
    pool.attach("--shared-store", "kv", b=b, fresh=fresh)
    pool.attach(apart=apart)
    shared = {"b": 1024, "fresh": 1024, "apart": 0}
    wait_until(lambda: pool.cached(TOKENS) == {"a": 1024} | shared, retry_on=KvatlasError)
    assert pool.client.overlap("m", TOKENS)["fresh"].external_tokens == 1024

    writer.stop()
    assert run_kvatlas("node", "remove", "a", "--server", server.address).returncode == 0
    assert pool.cached(TOKENS) == shared
    miss(pool, "fresh")
    wait_until(lambda: pool.cached(TOKENS) == dict.fromkeys(shared, 0))
    pool.wait("b", blocks=63)


def test_sharing_is_discovered_and_holds_across_shards(processes):
    cluster = Cluster(processes)
    shards = ConfigurePoolRequest(model="m", settings={"shards": 8})
    call(cluster.servers[0], AdminStub, "ConfigurePool", shards)
    pool = ScriptedPool(processes, ",".join(cluster.addresses))
    engines = {f"n{number}": pool.engine() for number in range(6)}
    for node, engine in engines.items():
        options = {"lmcache.remote_url": "redis://other" if node == "n5" else "redis://kv"}
        engine.routes["/server_info"] = connector("LMCacheConnectorV1", options)
    pool.attach(**engines)
    for number in range(5):
        tokens = list(range(number * 1000, number * 1000 + 257))
        chunk = stored([number + 1], tokens, None, 256, medium="cpu")
        engines[f"n{number}"].send(chain(1, 1, 9000), chunk)
        expected = dict.fromkeys(engines, 256) | {"n5": 0}
        wait_until(lambda t=tokens, e=expected: pool.cached(t) == e, retry_on=KvatlasError)
