"""A warm cache, learned from hints. The engine holds a system prompt that we never saw stored."""

import random

import pytest

from kvatlas_proto.v1.registry_pb2 import PoolRecord, Registry
from kvatlas_proto.v1.types_pb2 import Load
from kvatlas_proto.v1.uplink_pb2 import Dispute, Hint, Outcome
from tests.node_agent.rig import Rig, keys_of
from tests.support.publisher import removed, stored


def text(seed, length):
    return random.Random(seed).choices(range(50_000), k=length)


SYSTEM = text("system", 96)
CHAT = SYSTEM + text("chat", 70)


def hashes(tokens, size=16, salt=None):
    return [hash((salt, *tokens[:end])) for end in range(size, len(tokens) + 1, size)]


def store(tokens, start, size=16, salt=None, **fields):
    """Of all the whole blocks from `start` on."""
    own, first = hashes(tokens, size, salt), start // size
    return stored(own[first:], tokens[start : len(own) * size], own[first - 1], size, **fields)


class Warm(Rig):
    ended_at = 0  # each request is placed as the one before it ends

    def __init__(self, saved=None, **spec):
        super().__init__(saved, **spec)
        if not saved:
            self.send(sequence=500)

    def book(self, tokens, name="r", lora="", salt=None):
        keys = keys_of(tokens, lora, salt)
        since = max(self.ended_at, self.node.mirror.era_began)
        hint = Hint(booking_id=name, keys=keys, tokens=len(tokens), lora=lora, sequence=since)
        self.node.hint(hint, now=0)
        return self

    def end(self, cached=None, name="r", ran=True):
        self.node.outcome(Outcome(booking_id=name, ran=ran, cached_tokens=cached), now=0)
        self.node.tick(1)
        self.ended_at = self.catch_up().node.log.sequence
        return self

    def serve(self, tokens, cached, size=16, **fields):
        self.book(tokens, lora=fields.get("lora_name", ""))
        return self.send(store(tokens, cached, size, **fields)).end(cached)

    def restarted(self):
        successor = Warm(self.save(), has_replay=True)
        successor.sequence, successor.history = self.sequence, self.history
        successor.replay()
        return successor


@pytest.fixture
def rig():
    return Warm()


@pytest.mark.parametrize("size", [1, 8, 16, 24, 32])
@pytest.mark.parametrize("hint_first", [True, False])
def test_one_request_teaches_its_whole_prompt_and_eviction_ends_it(rig, size, hint_first):
    system = text("system", 100)
    chat, start = system + text("chat", 92), 100 // size * size
    steps = [lambda: rig.book(chat), lambda: rig.send(store(chat, start, size))]
    for step in steps if hint_first else reversed(steps):
        step()
    assert rig.cached(chat) == rig.end(start).cached(chat) == 192
    assert rig.node.mirror.state.orphans == 0

    own = hashes(chat, size)
    assert rig.send(removed(own[start // size :])).cached(chat) == 96
    assert rig.send(removed([own[start // size - 1]])).claims == 0


def test_further_conversations_need_no_hint_and_survive_a_restart(rig):
    other = SYSTEM + text("other", 40)
    rig = rig.serve(CHAT, 96).restarted()
    assert rig.send(store(other, 96)).cached(other) == 128
    rig.save()
    rig.send(removed(hashes(CHAT)[6:]), removed(hashes(other)[5:]))
    assert rig.claims == rig.restarted().claims == 0


def test_a_prefix_is_claimed_while_any_of_its_anchors_stays(rig):
    old_chats = [SYSTEM + text(seed, 80) for seed in range(300)]
    for chat in old_chats:
        rig.serve(chat, 128)
    for chat in old_chats:
        assert rig.cached(chat) == 176
        assert rig.send(removed(hashes(chat)[6:])).cached(chat) == 96 * (chat is not old_chats[-1])
    assert rig.claims == 0


def test_chunked_prefill_and_output_are_adopted_with_their_prompt(rig):
    reply = CHAT + text("reply", 60)
    rig.send(store(CHAT[:128], 96), store(CHAT, 128), store(reply, 160)).book(CHAT).end(96)
    assert rig.cached(reply) == 224


def test_what_was_evicted_before_the_hint_came_is_not_claimed(rig):
    rig.send(store(CHAT, 96), removed(hashes(CHAT)[8:])).book(CHAT)
    assert rig.cached(CHAT) == 128
    assert Warm().send(store(CHAT, 96), removed(hashes(CHAT)[3:])).book(CHAT).claims == 0


def test_salts_and_adapters_keep_their_own(rig):
    rig.book(CHAT, salt="a").send(store(CHAT, 96, salt="a")).end(96)
    rig.book(CHAT).send(store(CHAT, 96, salt="sql", lora_name="sql"))
    assert (rig.cached(CHAT, salt="a"), rig.cached(CHAT), rig.claims) == (160, 0, 10)


def test_two_prompts_that_end_alike_are_told_apart_by_their_next_turn(rig):
    twin = text("another system", 96) + CHAT[96:]
    rig.book(CHAT).book(twin, "twin").send(store(twin, 96), store(CHAT, 96))
    assert rig.end(96).end(96, "twin").claims == 0
    longer = CHAT + text("next", 40)
    assert (rig.serve(longer, 160).cached(longer), rig.cached(twin)) == (192, 0)


@pytest.mark.parametrize(
    "ending",
    [
        lambda rig: rig.end(ran=False),
        lambda rig: rig.end(160),  # all of it was cached, so it stored nothing
        lambda rig: rig.end(0),
        lambda rig: rig.send(store(CHAT, 96)).end(96),
        lambda rig: rig.send(stored(hashes(CHAT), CHAT[:160])).end(),
        lambda rig: rig.node.tick(601),
    ],
)
def test_another_requests_store_is_not_kept_for_ours(rig, ending):
    stranger = text("another system", 96) + CHAT[96:] + text("reply", 40)
    rig.book(CHAT).send(store(stranger[:166], 96), store(stranger, 160))
    ending(rig)
    rig.send(removed(hashes(CHAT)))  # whatever the engine held of ours
    assert rig.claims == 0


def test_a_store_from_before_the_placement_is_another_requests(rig):
    assert rig.send(store(CHAT, 96)).end().book(CHAT).end(96).claims == 0


def test_an_adoption_on_trial_does_not_outlive_its_agent(rig):
    assert rig.book(CHAT).send(store(CHAT, 96)).restarted().claims == 0


def test_text_that_repeats_itself_is_placed_by_the_engines_count(rig):
    chat = SYSTEM + [7] * 100
    assert rig.book(chat).send(store(chat, 96)).claims == 0
    assert rig.end(96).cached(chat) == 192
    assert rig.send(removed(hashes(chat)[6:])).cached(chat) == 96


def test_a_prompt_that_waits_for_its_count_takes_no_other_store(rig):
    chat = SYSTEM + [7] * 100
    stranger = text("another system", 96) + [7] * 16 + text("its own", 16)
    assert rig.book(chat).send(store(chat, 96), store(stranger, 96)).claims == 0


def test_a_late_hint_mends_no_prefix_that_is_gone(rig):
    rig.send(stored(hashes(SYSTEM), SYSTEM), store(CHAT, 96), removed(hashes(CHAT)))
    assert rig.book(CHAT).end(96).claims == 0


def test_after_a_loss_the_next_turn_brings_back_the_whole_conversation(rig):
    longer = CHAT + text("next", 40)
    assert rig.serve(CHAT, 96).send(sequence=900).claims == 0
    assert rig.serve(longer, 160).cached(longer) == 192


def test_an_inferred_prefix_is_audited(rig):
    rig.serve(CHAT, 96).catch_up()
    rig.node.dispute(Dispute(sequence=rig.node.log.sequence, keys=keys_of(SYSTEM)[16:32]), now=0)
    rig.node.tick(1)
    assert rig.cached(CHAT) == 0


def test_an_invalidated_adapter_is_not_learned_again_through_its_anchor(rig):
    rig.serve(CHAT, 96, lora_name="a")
    rig.node.obey(
        Registry(id=1, revision=2, pools={"m": PoolRecord(invalidated_adapters={"a": 2})})
    )
    assert rig.restarted().serve(SYSTEM + text("other", 40), 96, lora_name="a").claims == 0


def test_a_window_group_is_adopted_with_its_full_attention_group(rig):
    full = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 33}
    rig.book(CHAT).send(store(CHAT, 96, **window), store(CHAT, 96, **full)).end(96)
    assert (rig.cached(CHAT), rig.cached(SYSTEM)) == (160, 0)


def test_only_a_node_with_something_to_learn_asks_for_hints(rig):
    assert not Rig().send(stored(hashes(CHAT), CHAT[:160])).node.wants_hints
    assert rig.serve(CHAT, 96).node.wants_hints
    rig.node.load = Load(capacity_tokens=160)
    for now in 1000, 2000:
        rig.node.tick(now)
    assert not (rig.node.incomplete_reason or rig.node.wants_hints)


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_late_hint_is_void_if_a_store_since_its_placement_was_not_kept(overtaken):
    """That store, from while the node wanted no hints, may have been the request's own."""
    rig = Rig().send(store(text("known", 32), 0) | {"parent_block_hash": None})
    assert not rig.node.wants_hints
    placed_at = rig.node.log.sequence
    if overtaken:
        rig.send(store(text("other", 32), 0) | {"parent_block_hash": None})
    rig.send(store(CHAT, len(SYSTEM)))
    hint = Hint(booking_id="r", keys=keys_of(CHAT), tokens=len(CHAT), sequence=placed_at)
    rig.node.hint(hint, now=0)
    assert rig.cached(CHAT) == (0 if overtaken else 160)
