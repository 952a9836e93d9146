"""The speeds of decoding and of slower tiers are learned, and then priced."""

import pytest

from kvatlas_core.index.planes import Tier
from tests.core.rig import Rig, only


def taught(nodes):
    rig = Rig(nodes)
    for _ in range(8):
        rig.serve(rig.text(10_000), ms=1_000)
    return rig


def reply(rig, name, ms_per_token, meanwhile=lambda: None):
    rig.book(rig.text(32), **only(name))
    booking_id = rig.booking_id
    rig.pool.first_token(booking_id, rig.now)
    meanwhile()
    rig.now += 200 * ms_per_token / 1000
    rig.pool.finish(booking_id, rig.now, output_tokens=200)


def with_a_slow_decoder(rig):
    for _ in range(10):
        for name, ms_per_token in (("n0", 60), ("n1", 10), ("n2", 10)):
            reply(rig, name, ms_per_token)
    return rig


def test_the_same_load_costs_more_on_a_node_that_decodes_slowly():
    rig = with_a_slow_decoder(taught(3))
    for name in [*rig.nodes] * 5:
        rig.book(rig.text(320), **only(name))
    slow, fast = (rig.choose(rig.text(32), **only(name)).chosen.cost for name in ("n0", "n1"))
    assert slow.decode_ms == pytest.approx(fast.decode_ms * 60 / (80 / 3), rel=0.1)


def test_a_slow_decode_node_costs_the_extra_time_of_the_reply_until_it_is_tried_again():
    rig = with_a_slow_decoder(taught(3))

    def extra_ms(**fields):
        return rig.choose(rig.text(32), pair=True, **only("n0"), **fields).decode.cost.decode_ms

    assert extra_ms() == pytest.approx(200 * (60 - 80 / 3), rel=0.1)
    assert extra_ms(max_tokens=20) == pytest.approx(extra_ms() / 10)
    rig.now += 200
    rig.scrape("n0")
    assert extra_ms() == 0


def test_prefills_beside_a_reply_do_not_pass_for_slow_decoding():
    rig = taught(2)
    for _ in range(10):
        reply(rig, "n0", 10, lambda: rig.serve(rig.text(15_000), ms=1_500, **only("n0")))
        reply(rig, "n1", 10)
    assert rig.nodes["n0"].load.decode_rate.tokens_per_ms() == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("tier", [Tier.CPU, Tier.DISK, Tier.EXTERNAL])
@pytest.mark.parametrize("tokens_per_ms", [2, 200])
def test_a_tier_is_priced_by_what_its_reloads_took(tier, tokens_per_ms):
    rig = taught(1)
    for _ in range(8):
        rig.store("n0", prompt := rig.text(16_000), tier)
        rig.serve(prompt + rig.text(2_000), ms=16_000 / tokens_per_ms + 200)
    rig.store("n0", prompt := rig.text(8_000), tier)
    cost = rig.choose(prompt).chosen.cost
    assert cost.reload_ms == pytest.approx(8_000 / tokens_per_ms, rel=0.02)
    assert rig.nodes["n0"].load.prefill_tokens_per_ms == pytest.approx(10, rel=0.01)
