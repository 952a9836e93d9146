import re

import pytest

from kvatlas_agent.events.tiers import USUALLY_SHARED, Tiers
from kvatlas_core.index.planes import Tier
from kvatlas_proto.v1.uplink_pb2 import Dispute
from tests.node_agent.rig import Rig, chain, keys_of, prompt
from tests.support.publisher import CLEARED, removed, stored

TOKENS = prompt(65)


def chunks(first=0, end=4, medium="cpu"):
    """As LMCache's engine sends them: a token too many, and the parent 0 for a later start."""
    return [
        stored([9000 + n], TOKENS[n * 256 : n * 256 + 257], parent, 256, medium=medium)
        for n in range(first, end)
        for parent in [None if n == 0 else 0 if n == first else 8999 + n]
    ]


def on_gpu(offset, **fields):
    return stored(range(offset + 1, offset + 65), TOKENS[:1024], **fields)


def off_gpu(offset):
    return removed(range(offset + 1, offset + 65))


SALTED, ADAPTED = {"extra_keys": [["a"]] + [None] * 63}, {"lora_name": "sql"}


@pytest.fixture
def rig():
    return Rig().send(chain(1, 1, 5000))


def test_chunks_with_a_token_too_many_are_credited_whole(rig):
    assert rig.send(*chunks()).cached(TOKENS, Tier.CPU) == 1024
    assert list(rig.info.chunk_grains) == [0, 16, 0, 0]
    assert not rig.node.incomplete_reason


@pytest.mark.parametrize(("fields", "own"), [(SALTED, {"salt": "a"}), (ADAPTED, {"lora": "sql"})])
@pytest.mark.parametrize("evicted_first", [False, True])
def test_chunks_take_the_salt_or_adapter_of_the_blocks_they_copy(rig, fields, own, evicted_first):
    rig.send(on_gpu(100), on_gpu(0, **fields))
    later = [chunks(), [off_gpu(0), off_gpu(100)]]
    for events in reversed(later) if evicted_first else later:
        rig.send(*events)
    assert (rig.cached(TOKENS, Tier.CPU, **own), rig.cached(TOKENS, Tier.CPU)) == (1024, 0)
    assert not rig.node.incomplete_reason


def test_one_chunk_hash_may_stand_for_several_salts(rig):
    rig.send(on_gpu(0, **SALTED), *chunks(), on_gpu(100), *chunks(), off_gpu(0), off_gpu(100))
    assert rig.cached(TOKENS, Tier.CPU, salt="a") == rig.cached(TOKENS, Tier.CPU) == 1024
    rig.send(removed([9002], medium="cpu"))
    assert rig.cached(TOKENS, Tier.CPU, salt="a") == rig.cached(TOKENS, Tier.CPU) == 512


def test_a_later_turns_chunks_are_placed_though_they_name_no_parent(rig):
    rig.send(chain(1, 40), *chunks(0, 2)).send(chain(41, 64), *chunks(2, 4), off_gpu(0))
    assert rig.cached(TOKENS, Tier.CPU) == 1024


def test_a_chunk_that_names_only_its_last_block_is_credited_by_the_engines_setting():
    rig = Rig(tiers=Tiers(chunk_blocks=4, names_whole_chunks=True)).send(on_gpu(0))
    rig.send(stored([4, 8], [], block_size=0, medium="CPU"), off_gpu(0))
    assert (rig.cached(TOKENS, Tier.CPU), rig.info.chunk_grains[Tier.CPU]) == (128, 4)
    assert rig.send(removed([8], medium="CPU")).cached(TOKENS, Tier.CPU) == 64


def test_the_end_of_a_prompt_does_not_set_the_size_of_chunks(rig):
    rig.send(stored([77], prompt(2, 7000), None, 32, medium="cpu"), *chunks())
    assert (rig.cached(TOKENS, Tier.CPU), rig.claims) == (1024, 1 + 64)


@pytest.mark.parametrize(
    ("event", "why"),
    [
        (stored([1], TOKENS[:100], None, 100, medium="cpu"), "on cpu .* 100 tokens"),
        (stored([1], [], block_size=0, medium="STORAGE"), "on STORAGE .* never saw"),
        (stored([1], TOKENS[:300], None, 256, medium="cpu"), "cannot read"),
        (stored([1], TOKENS[:8], None, 8), "on GPU .* parts of blocks"),
        ({"type": "BlockStored", "block_hashes": "many"}, "cannot read"),
    ],
)
def test_a_store_that_is_passed_over_shows_in_the_state(rig, event, why):
    assert rig.send(event).claims == 1
    assert re.search(why, rig.node.incomplete_reason)
    assert not rig.node.wants_hints
    assert not rig.send(CLEARED).node.incomplete_reason


@pytest.mark.parametrize(("stored_again", "left"), [(0, 256), (3, 768)])
def test_a_miss_withdraws_what_the_tier_has_not_stored_again(rig, stored_again, left):
    since = rig.send(*chunks()).node.log.sequence
    rig.node.dispute(Dispute(sequence=since, slower_keys=keys_of(TOKENS)[16 * 8 :]), now=0)
    rig.send(*chunks(0, stored_again)).node.tick(1)
    assert rig.cached(TOKENS, Tier.CPU) == left


def wait(rig, start, end):
    for now in range(start, end):
        rig.node.tick(now)
    return rig


def test_claims_that_no_removal_will_end_expire_unless_the_gpu_uses_them():
    rig = Rig(tiers=Tiers(ttl_s=80)).send(chain(1, 32), *chunks())
    assert wait(rig, 1, 81).cached(TOKENS, Tier.CPU) == 1024
    assert wait(rig, 81, 100).send(removed(range(1, 33))).cached(TOKENS, Tier.CPU) == 512
    assert wait(rig, 100, 200).claims == 0


def test_a_tier_that_announces_removals_keeps_its_claims():
    own = Rig(tiers=Tiers(ttl_s=8)).send(on_gpu(0), on_gpu(0, medium="CPU"), off_gpu(0))
    other = Rig(tiers=Tiers(ttl_s=8)).send(chain(1, 1), *chunks(), removed([1], medium="cpu"))
    assert [wait(rig, 1, 50).cached(TOKENS, Tier.CPU) for rig in (own, other)] == [1024, 1024]


def test_hicaches_storage_holds_what_reached_its_cpu_tier():
    rig = Rig(tiers=Tiers(backs_up_cpu=True)).send(chain(1, 4), chain(1, 4, medium="CPU_PINNED"))
    rig.send(removed(range(1, 5)), removed(range(1, 5), medium="CPU_PINNED"))
    assert (rig.cached(TOKENS, Tier.DISK), rig.cached(TOKENS, Tier.EXTERNAL)) == (0, 64)


def test_saved_claims_go_when_their_medium_becomes_a_shared_store(rig):
    shared = Tiers(shared_store="s", shared_media=USUALLY_SHARED)
    rig = rig.send(*chunks()).restarted(has_replay=True, tiers=shared)
    rig.replay()
    assert rig.claims == 1
    rig = rig.send(*chunks()).restarted(tiers=shared)
    rig.replay()
    assert (rig.cached(TOKENS, Tier.DISK), rig.cached(TOKENS, Tier.EXTERNAL)) == (0, 1024)


def other_prompts(count, blocks, start):
    return [chain(1, blocks, start + 100_000 * n) for n in range(count)]


@pytest.mark.parametrize(
    ("earlier", "between"),
    [((0, 0), (12, 1_000)), ((20, 1_000), (200, 5))],
    ids=["in a burst at the start", "after a long time without any"],
)
def test_the_first_chunks_find_their_blocks_behind_other_stores(rig, earlier, between):
    rig.send(*other_prompts(*earlier, start=10**7))
    rig.send(chain(1, 64), *other_prompts(*between, start=10**8))
    assert rig.send(*chunks(2, 4), *chunks(0, 2), off_gpu(0)).cached(TOKENS, Tier.CPU) == 1024
    assert not rig.node.incomplete_reason


@pytest.mark.parametrize("offloads", [False, True])
def test_tokens_are_kept_at_length_only_for_an_engine_that_offloads(rig, offloads):
    rig.send(*chunks() if offloads else ())
    rig.send(*other_prompts(40, 1_000, start=10**7))
    assert (rig.node.mirror.offloads._recent_bytes > 1 << 20) == offloads


# vLLM's self-describing chunks of four blocks, for two prompts that part after the second.
ONE, OTHER = prompt(4), prompt(2) + prompt(2, 7000)
ONE_HASHES, OTHER_HASHES = [1, 2, 3, 4], [1, 2, 13, 14]


def overlapping(**fields):
    return [stored(ONE_HASHES, ONE, **fields), stored(OTHER_HASHES, OTHER, **fields)]


@pytest.mark.parametrize(("medium", "tier"), [("CPU", Tier.CPU), ("STORAGE", Tier.DISK)])
@pytest.mark.parametrize("seen_on_gpu", [False, True])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_hash_that_two_chunks_list_stays_until_both_are_gone(medium, tier, seen_on_gpu, restarts):
    rig = Rig().send(*overlapping() if seen_on_gpu else ()).send(*overlapping(medium=medium))
    if seen_on_gpu:
        rig.send(removed(ONE_HASHES), removed(OTHER_HASHES))
    if restarts:
        rig = rig.restarted(has_replay=True)
        rig.replay()
    rig.send(removed(ONE_HASHES, medium=medium))
    assert (rig.cached(OTHER, tier), rig.cached(ONE, tier)) == (64, 32)
    assert rig.send(removed(OTHER_HASHES, medium=medium)).cached(OTHER, tier) == 0


def test_salted_chunks_that_overlap_are_counted_too():
    rig = Rig().send(*overlapping(extra_keys=[["a"], None, None, None]))
    rig.send(*overlapping(medium="CPU"), removed(ONE_HASHES), removed(OTHER_HASHES))
    rig.send(removed(ONE_HASHES, medium="CPU"))
    assert rig.cached(OTHER, Tier.CPU, salt="a") == 64
    assert rig.send(removed(OTHER_HASHES, medium="CPU")).cached(OTHER, Tier.CPU, salt="a") == 0


def test_the_tail_of_a_hybrid_models_prompt_is_a_chunk_of_its_own():
    def in_both_groups(make, *arguments, **fields):
        return [make(*arguments, group_idx=group, **fields) for group in (0, 1)]

    rig = Rig().send(*in_both_groups(chain, 1, 4))
    rig.send(*in_both_groups(chain, 1, 4, medium="CPU"), *in_both_groups(chain, 1, 2, medium="CPU"))
    rig.send(*in_both_groups(removed, ONE_HASHES))
    assert rig.send(*in_both_groups(removed, [1, 2], medium="CPU")).cached(ONE, Tier.CPU) == 64
    assert rig.send(*in_both_groups(removed, ONE_HASHES, medium="CPU")).cached(ONE, Tier.CPU) == 0


@pytest.mark.parametrize(
    ("medium", "tier", "first_blocks"),
    [("CPU", Tier.CPU, 4), ("STORAGE", Tier.DISK, 4), ("cpu", Tier.CPU, 2), ("DISK", Tier.DISK, 2)],
)
def test_blocks_that_are_only_announced_again_go_with_one_removal(medium, tier, first_blocks):
    rig = Rig().send(chain(1, 4), chain(1, first_blocks, medium=medium), chain(1, 4, medium=medium))
    assert rig.send(removed(ONE_HASHES)).cached(ONE, tier) == 64
    assert rig.send(removed(ONE_HASHES, medium=medium)).cached(ONE, tier) == 0
