"""A placement made without a server obeys the same rule of eligibility as one made with it."""

import random

import pytest

from benchmarks.harness.feeder import Feeder
from kvatlas import Client, UnavailableError
from kvatlas._fallback import place_by_hashing
from kvatlas_core.fleet.node import Role
from kvatlas_core.placement.filters import NoCandidatesError, eligible_nodes
from kvatlas_proto.v1.router_pb2 import PlaceRequest
from kvatlas_server.convert import read_place
from tests.routing.rig import listing
from tests.support.nodes import MODEL, prompt
from tests.support.pools import Rig

NODES = 8


def random_pool(rng):
    rig = Rig(NODES)
    names = list(rig.caches)
    for name in names:
        adapters = rng.choice([None, [], ["sql"], ["sql", "poet"]])
        rig.clear(
            name,
            role=rng.choice([0, 0, 1, 2]),
            version=rng.choice(["v1", "v1", "v2"]),
            adapters=adapters,
            adapters_known=adapters is not None,
            stale_reason=rng.choice([""] * 9 + ["its weights changed"]),
            engine={"context_tokens": rng.choice([0, 64, 128, 128, 256])},
        )
        rig.heartbeat(name, down_reason=rng.choice([""] * 9 + ["it does not answer"]))
    serving = rng.choice([[], [], ["v1"], ["v2"]])
    rig.decree(serving_versions=serving, drained_nodes=rng.sample(names, rng.choice([0, 1, 3])))
    silent, ejected = rng.choice([0, 0.3, 1]), rng.choice([0, 0.3, 0.8])
    for node in rig.pool.fleet.nodes.values():
        reason = "it fails" if rng.random() < ejected else ""
        health = node.health._replace(silent=rng.random() < silent, ejected=reason)
        rig.pool.fleet.update(node, node.info, health)
    return rig.pool


def random_request(rng, names):
    length = rng.choice([1, 63, 64, 100, 200, 300])
    return PlaceRequest(
        prompt={
            "length": length,
            "keys": rng.randbytes(length // 16 * 8),
            "lora": rng.choice(["", "", "sql", "poet", "unheard of"]),
        },
        booking_id=str(rng.random()),
        version=rng.choice(["", "", "v1", "v2"]),
        nodes=rng.sample(names, rng.choice([0, 0, 0, 4])),
        pair=rng.random() < 0.4,
        fallbacks=NODES,
    )


def reachable(listed, place, rng):
    """Every node that the client names, over many sessions and loads: to prefill, and to decode."""
    firsts, decoders = set(), set()
    for session in range(100 if place.pair else 1):
        place.session = place.booking_id = str(session)
        load = {f"n{number}": rng.randrange(4) for number in range(NODES)}
        if response := place_by_hashing(listed, place, load, 0):
            targets = [response.target, *response.fallbacks]
            firsts |= {target.node for target in targets}
            if place.pair:
                assert {target.version for target in targets} == {response.decode.version}
                decoders.add(response.decode.node)
    return firsts, decoders


@pytest.mark.parametrize("seed", range(4))
def test_the_clients_eligible_nodes_are_the_servers(seed):
    rng = random.Random(seed)
    for _ in range(15):
        pool = random_pool(rng)
        (listed,) = listing(*pool.listing().values()).pools.values()
        for _ in range(20):
            place = random_request(rng, list(pool.fleet.nodes))
            request = read_place(place, b"", "")
            try:
                nodes = pool.placer.filter(request).nodes
            except NoCandidatesError:
                nodes = []
            decoders = set()
            for node in nodes if place.pair else ():
                request.version = node.info.version
                decoders |= {n.id for n in eligible_nodes(pool.fleet, request, Role.DECODE).nodes}
            expected = {node.id for node in nodes}, decoders
            assert reachable(listed, place, rng) == expected, place


def test_a_pairs_fallbacks_have_the_weights_of_its_decode_node():
    rig = Rig(6)
    for number, name in enumerate(rig.caches):
        rig.clear(name, role=1 if number < 4 else 2, version=f"v{number % 2}")
    request = read_place(PlaceRequest(pair=True, fallbacks=2), b"", "")
    placement = rig.pool.place(request, rig.pool.fleet.match(request), 0)
    versions = [offer.node.info.version for offer in placement.fallbacks]
    assert versions == [placement.decode.node.info.version]


@pytest.mark.parametrize("model", [MODEL, "other name"])
def test_without_a_server_an_adapters_requests_all_reach_the_one_node_that_has_it(processes, model):
    server = processes.server()
    feeder = processes.closing(Feeder(server.address, MODEL))
    engine = {"served_names": [MODEL, "other name"]}
    for name in "abcdef":
        adapters = ["sql"] if name == "d" else []
        feeder.add(name, adapters=adapters, adapters_known=True, engine=engine)
    feeder.settle()
    client = processes.closing(Client(server.address, timeout_s=30))
    client.place(model, prompt(0)).cancel()
    server.kill()
    assert {client.place(model, prompt(seed), lora="sql").node for seed in range(40)} == {"d"}
    with pytest.raises(UnavailableError):
        client.place(model, prompt(0), lora="poet")
