import hashlib
from collections import Counter

import pytest

from kvatlas_core.fleet.request import PromptParts
from tests.core.rig import Rig


@pytest.fixture
def rig():
    rig = Rig(nodes=0)
    for name in ("v1", "v2", "v3"):
        rig.add(name, version=name)
    return rig


def versions(rig, conversations, shares, turn=1):
    rig.pool.placer.rollout.set_shares(rig.nodes.keys(), shares)
    chosen = []
    for keys, fields in conversations:
        chosen.append(
            rig.place(
                keys + hashlib.shake_128(keys).digest(32 * (turn - 1)), **fields
            ).chosen.node.id
        )
        rig.pool.finish(rig.booking_id, rig.now)
    return chosen


@pytest.mark.parametrize(
    "named_by",
    [
        lambda n: {"session": f"s{n}"},
        lambda n: {"parts": PromptParts(b"same", b"", n.to_bytes(4), 0)},
        lambda n: {},
    ],
)
def test_conversations_are_divided_by_share_and_stay_as_the_share_grows(rig, named_by):
    system = rig.text(512)
    conversations = [(system + rig.text(64), named_by(n)) for n in range(1_000)]
    versions(rig, [(system, {})], {"v3": 0.1})
    first = versions(rig, conversations, {"v3": 0.1})
    counts = Counter(first)
    assert 70 < counts["v3"] < 130 and abs(counts["v1"] - counts["v2"]) < 100
    assert versions(rig, conversations, {"v3": 0.1}, turn=2) == first
    grown = versions(rig, conversations, {"v3": 0.5}, turn=3)
    assert 440 < grown.count("v3") < 560
    assert all(now == "v3" for was, now in zip(first, grown, strict=True) if was == "v3")


def test_a_pin_comes_first_and_a_version_without_nodes_loses_no_request(rig):
    conversations = [(rig.text(64), {}) for _ in range(20)]
    assert set(versions(rig, conversations, {"v3": 1.0})) == {"v3"}
    assert versions(rig, [(rig.text(64), {"version": "v1"})], {"v3": 1.0}) == ["v1"]
    rig.set_health("v3", down="it died")
    assert "v3" not in versions(rig, conversations, {"v3": 1.0})
