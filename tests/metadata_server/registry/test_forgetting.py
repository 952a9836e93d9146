"""Invalidations never fill the registry, and none is ever lifted by being forgotten."""

import pytest

from kvatlas_core.fleet.node import State
from kvatlas_proto.v1.admin_pb2 import InvalidateRequest, MoveVersionRequest
from kvatlas_proto.v1.peer_pb2 import Holding
from kvatlas_proto.v1.registry_pb2 import Registry
from kvatlas_server.pools.rules import invalidated_at
from kvatlas_server.registry import edits
from kvatlas_server.registry.format import changed, decode, encode
from tests.support.pools import MODEL, Rig


def step(number):
    return f"policy-2026-05-01-run-seven-step-{number:08}"


def invalidated(registry, numbers, what="version"):
    """As one change, since thousands would take too long."""

    def change(draft):
        for number in numbers:
            draft.revision += 1
            request = InvalidateRequest(**{what: step(number)})
            edits.invalidate(draft.pools[MODEL], draft.revision, request)

    return changed(registry, change)


def moved(registry, node, version):
    request, nodes = MoveVersionRequest(version=version), [Holding(status={"node": node})]
    return changed(
        registry, lambda r: edits.move(r.pools[MODEL], r.revision, request, nodes, {node})
    )


@pytest.fixture(scope="module")
def registry():
    """Node n1 went back to step 1 before 50,000 more were invalidated."""
    registry = moved(invalidated(Registry(id=1, revision=1), range(2)), "n1", step(1))
    for first in range(2, 50_000, 1_000):
        registry = invalidated(registry, range(first, first + 1_000))
        assert registry.ByteSize() <= 512 << 10
    return decode(encode(registry), "here")


def test_every_old_version_stays_invalidated_and_new_ones_are_not(registry):
    assert step(0) not in registry.pools[MODEL].invalidated_versions
    assert all(invalidated_at(registry, MODEL, step(n)) for n in range(0, 50_000, 7))
    assert not any(invalidated_at(registry, MODEL, step(n)) for n in range(60_000, 62_000))
    assert not invalidated_at(registry, "another model", step(0))


def test_a_node_on_a_forgotten_version_is_stale_until_it_is_moved_there(registry):
    rig = Rig()

    def states(registry):
        rig.apply_view(registry)
        applied = {"registry_id": 1, "revision": registry.revision}
        for number in range(2):
            rig.clear(f"n{number}", version=step(number), applied=applied)
        return [node.health.describe()[0] for node in rig.pool.fleet.nodes.values()]

    assert states(registry) == [State.STALE, State.READY]
    registry = moved(registry, "n0", step(0))
    assert states(registry) == [State.READY, State.READY]
    assert step(0) in registry.pools[MODEL].invalidated_versions, "so its agent drops old blocks"


def test_a_node_behind_a_forgotten_adapter_invalidation_gets_no_credit_for_adapters():
    registry = invalidated(Registry(id=1, revision=1), range(8_000), "adapter")
    assert step(0) not in registry.pools[MODEL].invalidated_adapters
    rig = Rig(nodes=1)
    rig.apply_view(registry)
    tokens = rig.text(65)
    rig.claim("n0", tokens)

    def credit(lora):
        rig.place(tokens, lora=lora)
        expected = rig.pool.bookings.get(rig.booking_id).expected_tokens
        rig.report(finish={})
        return expected

    assert (credit(""), credit(step(0))) == (64, 0)
