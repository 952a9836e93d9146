import pytest

from kvatlas_core.index.planes import Tier
from kvatlas_proto.v1.registry_pb2 import Move, PoolRecord, Registry
from tests.node_agent.rig import AGENT_ID, Rig, chain, prompt, rig_with_replay
from tests.support.publisher import CLEARED, removed, stored

PATHS = {"a": "/a", "b": "/b"}


def registry(revision, registry_id=1, **record):
    return Registry(id=registry_id, revision=revision, pools={"m": PoolRecord(**record)})


def move(version, revision=5, agent_id=AGENT_ID, flushed=False, registry_id=1):
    moves = {"n": Move(version=version, revision=revision, agent_id=agent_id, flushed=flushed)}
    return registry(revision, registry_id, moves=moves)


@pytest.fixture
def rig():
    rig = rig_with_replay(configured_version="v1", reported_version="a")
    rig.node.obey(registry(1))
    rig.send(chain(1, 3), chain(1, 3, medium="CPU"), chain(1, 3, 300))
    rig.node.report_version("a")
    return rig


def test_a_move_drops_every_tier_and_credits_no_late_store(rig):
    rig.send(chain(1, 3, medium="DISK")).node.obey(move("v2"))
    assert rig.send(chain(1, 3), chain(4, 4), chain(1, 3, medium="CPU")).claims == 0
    assert (rig.info.version, rig.info.applied.revision) == ("v2", 5)
    assert "flush" in rig.info.stale_reason


def test_a_clear_ends_the_staleness_but_late_offloads_stay_uncredited(rig):
    rig.node.obey(move("v2"))
    rig.send(CLEARED, chain(1, 2, 500), chain(1, 3, medium="CPU"), chain(1, 1, 500, medium="CPU"))
    rig.send(stored([1, 2], [], block_size=0, medium="DISK"))
    assert not rig.info.stale_reason
    assert (rig.cached(prompt(3), Tier.EXTERNAL), rig.claims) == (0, 3)


def test_a_restart_of_the_engine_ends_the_staleness(rig):
    rig.node.obey(move("v2"))
    rig.ranks.disconnected()
    rig.history = {}
    rig.replay()
    assert not rig.catch_up().info.stale_reason


def test_a_wild_sequence_number_does_not_end_the_staleness(rig):
    rig.node.obey(move("v2"))
    rig.send(sequence=2**60)
    rig.replay()
    assert rig.send(chain(1, 3), sequence=1).info.stale_reason


def test_a_move_that_vouches_for_a_flush_leaves_the_node_usable(rig):
    rig.node.obey(move("v2", flushed=True))
    assert rig.send(chain(4, 4), chain(1, 3, medium="CPU"), chain(1, 1, 500)).claims == 1
    assert not rig.info.stale_reason


def test_a_stale_node_can_be_vouched_for_later(rig):
    rig.node.obey(move("v2"))
    rig.node.obey(move("v2", revision=6, flushed=True))
    assert not rig.catch_up().info.stale_reason


def test_only_a_cache_that_is_provably_empty_needs_no_flush():
    untouched, unknown, warm = rig_with_replay(), Rig(), Rig().send(sequence=9)
    for rig in untouched, unknown, warm:
        rig.node.obey(move("v2"))
    assert [bool(r.catch_up().info.stale_reason) for r in (untouched, unknown, warm)] == [0, 1, 1]


def test_a_move_for_another_agent_is_only_noted(rig):
    rig.node.obey(move("v2", agent_id=99))
    assert (rig.claims, rig.info.version, rig.info.applied.revision) == (9, "v1", 5)


def test_a_move_applies_once_across_restarts_and_anew_in_another_registry(rig):
    rig.node.obey(move("v2", flushed=True))
    rig.node.report_version("v3")
    rig = rig.send(CLEARED, chain(1, 2)).restarted(configured_version="v1", reported_version="v3")
    rig.replay()
    rig.node.obey(move("v2", flushed=True))
    assert (rig.claims, rig.info.version) == (2, "v3")
    rig.node.obey(move("v4", revision=2, registry_id=2))
    assert (rig.claims, rig.info.version) == (0, "v4")


def test_another_configured_version_beside_the_same_process_is_stale(rig):
    rig = rig.restarted(configured_version="v2")
    rig.send(CLEARED, chain(1, 1), lost=True)
    rig.replay()
    assert rig.claims == 0
    assert "from v1 to v2" in rig.info.stale_reason


def test_another_configured_version_beside_a_new_process_is_not(rig):
    rig = rig.restarted(configured_version="v2")
    rig.history = {}
    rig.send(chain(1, 1), sequence=0, lost=True)
    rig.replay()
    rig.replay()
    assert (rig.claims, rig.info.version, rig.info.stale_reason) == (1, "v2", "")


def test_the_engines_word_without_a_flush_makes_the_node_stale(rig):
    rig.node.report_version("b")
    assert (rig.claims, rig.info.version) == (0, "b")
    assert rig.info.stale_reason


def test_a_clear_that_came_with_the_change_counts_as_its_flush(rig):
    rig.send(CLEARED).node.report_version("a")
    rig.send(chain(1, 2)).node.report_version("b")
    assert (rig.claims, rig.info.version, rig.info.stale_reason) == (0, "b", "")
    assert rig.send(chain(3, 3)).cached(prompt(3)) == 48


def test_a_clear_from_before_the_change_does_not(rig):
    rig.send(CLEARED, chain(1, 2)).node.report_version("a")
    rig.node.report_version("b")
    assert rig.catch_up().info.stale_reason


def test_the_engine_is_asked_at_once_when_stores_follow_a_flush(rig):
    asked = []
    rig.node._ask_version = lambda: asked.append(rig.sequence)
    rig.send().send(CLEARED).send(chain(1, 1)).node.report_version("a")
    rig.send(chain(2, 2))
    assert asked == [2, 3]


def test_our_own_flush_frees_the_node_and_credits_only_what_follows_the_clear(rig):
    rig.node.report_version("b")
    rig.node.versions.flush_confirmed("a")
    assert rig.catch_up().info.stale_reason
    rig.node.versions.flush_confirmed("b")
    assert (rig.send(chain(1, 3)).claims, rig.info.stale_reason) == (0, "")
    assert rig.send(CLEARED, chain(1, 1)).claims == 1


def test_a_move_is_not_repeated_when_its_registry_comes_back_under_a_new_id(rig):
    rig.node.obey(move("v2", flushed=True))
    rig.node.report_version("v3")
    rig.send(CLEARED, chain(1, 2))
    rig.node.obey(move("v2", flushed=True, registry_id=2))
    assert (rig.claims, rig.info.version) == (2, "v3")


def test_an_invalidated_adapter_loses_its_blocks_their_copies_and_descendants(rig):
    rig.send(chain(1, 2, 500, lora_name="a"), chain(1, 2, 700, lora_name="b"))
    rig.node.obey(registry(2, invalidated_adapters={"a": 2}))
    rig = rig.restarted(configured_version="v1")
    rig.replay()
    rig.send(chain(3, 3, 500, lora_name="a"), chain(1, 2, 500, lora_name="a", medium="CPU"))
    assert rig.send(chain(1, 2, 500, lora_name="a")).claims == 9 + 2
    rig.send(removed([503, 502, 501]), removed([502, 501], medium="CPU"))
    assert rig.send(chain(1, 2, 500, lora_name="a")).cached(prompt(2, 500), lora="a") == 32


@pytest.mark.parametrize("store_is_lost", [False, True])
def test_a_replay_does_not_bring_back_an_invalidated_adapter(rig, store_is_lost):
    rig.send(chain(1, 2, 500, lora_name="a"), chain(1, 2, 700, lora_name="b"), lost=True)
    if store_is_lost:
        rig.save = list
    rig = rig.restarted(configured_version="v1")
    rig.node.obey(registry(2, invalidated_adapters={"a": 2}))
    rig.catch_up().replay()
    assert (rig.cached(prompt(2, 500), lora="a"), rig.cached(prompt(2, 700), lora="b")) == (0, 32)
    assert rig.send(chain(1, 2, 900, lora_name="a")).cached(prompt(2, 900), lora="a") == 32


@pytest.mark.parametrize(("applied", "cached"), [(4, 0), (5, 32)])
def test_an_agent_that_missed_a_forgotten_invalidation_drops_every_adapter(rig, applied, cached):
    rig.node.obey(registry(applied))
    rig.send(chain(1, 2, 500, lora_name="a"), chain(1, 2, 700))
    rig.node.obey(registry(9, adapters_forgotten_at=5))
    rig.send()
    assert (rig.cached(prompt(2, 500), lora="a"), rig.cached(prompt(2, 700))) == (cached, 32)
    assert rig.send(chain(1, 2, 900, lora_name="a")).cached(prompt(2, 900), lora="a") == 32


def test_a_replay_does_not_bring_back_an_adapter_whose_invalidation_is_forgotten(rig):
    rig.send(chain(1, 2, 500, lora_name="a"), chain(1, 2, 700), lost=True)
    rig = rig.restarted(configured_version="v1")
    rig.node.obey(registry(9, adapters_forgotten_at=5))
    rig.catch_up().replay()
    assert (rig.cached(prompt(2, 500), lora="a"), rig.cached(prompt(2, 700))) == (0, 32)


def test_old_adapter_invalidations_cost_a_new_engine_nothing():
    rig = rig_with_replay()
    rig.node.obey(registry(2, invalidated_adapters={"a": 2}))
    assert rig.send(chain(1, 2, lora_name="a"), chain(1, 2, 500, medium="CPU")).claims == 4


def test_changes_to_a_registry_restored_from_a_backup_are_obeyed(rig):
    rig.node.obey(registry(9))
    rig = rig.send(chain(1, 2, 500, lora_name="a")).restarted(configured_version="v1")
    rig.replay()
    rig.node.obey(registry(3))
    assert (rig.claims, rig.info.applied.revision) == (9 + 2, 3)
    rig.node.obey(registry(4, invalidated_adapters={"a": 4}))
    assert rig.claims == 9


@pytest.mark.parametrize("medium", ["DISK", "STORAGE", "EXTERNAL", "cpu"])
@pytest.mark.parametrize("clear_first", [False, True])
def test_no_flush_frees_a_node_whose_tier_may_keep_the_old_kv(rig, medium, clear_first):
    rig.send(chain(1, 3, medium=medium))
    if clear_first:
        rig.send(CLEARED, chain(1, 1))
    rig.node.report_version("b")
    rig.node.versions.flush_confirmed("b")
    rig = rig.send(CLEARED, chain(1, 2)).restarted(configured_version="v1")
    rig.replay()
    assert rig.claims == 0
    assert "may keep the old KV through a flush: clear that" in rig.info.stale_reason
    rig.node.obey(move("b", flushed=True))
    assert (rig.send(chain(1, 2)).claims, rig.info.stale_reason) == (2, "")


@pytest.mark.parametrize(("medium", "stays_out"), [("DISK", True), ("cpu", False)])
def test_a_restart_clears_only_what_lived_in_the_engine(rig, medium, stays_out):
    rig.send(chain(1, 3, medium=medium)).node.obey(move("v2"))
    rig.ranks.disconnected()
    rig.history = {}
    rig.replay()
    assert bool(rig.catch_up().info.stale_reason) == stays_out


@pytest.mark.parametrize(
    "reload",
    [
        lambda rig: [rig.node.reloads.listed(paths) for paths in ({"b": "/b"}, PATHS)],
        lambda rig: rig.node.reloads.listed(PATHS | {"a": "/a-2"}),
        lambda rig: rig.send(chain(1, 0, 900, lora_name="a", lora_id=3)),
    ],
)
def test_a_reloaded_adapter_loses_its_old_claims(rig, reload):
    rig.node.reloads.listed(PATHS)
    rig.send(chain(1, 2, 500, lora_name="a", lora_id=1), chain(1, 2, 700, lora_name="b", lora_id=2))
    reload(rig)
    assert (rig.cached(prompt(2, 500), lora="a"), rig.cached(prompt(2, 700), lora="b")) == (0, 32)
    rig.send(stored([41, 42], prompt(2, 500), lora_name="a", lora_id=3))
    assert rig.cached(prompt(2, 500), lora="a") == 32
