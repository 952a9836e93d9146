"""Warming prompts, and keeping the prefixes that are marked."""

import json
import time

import anthropic
import openai
import pytest

from tests.gateway.rig import SECRET, Gateway, seen_by, user
from tests.support.engines import Fleet
from tests.support.misses import words
from tests.support.processes import run_kvatlas, wait_until
from tests.support.warming import WAYS, cached_share, check_warming, marked

CACHE_TOKENS = 16_384
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


@pytest.mark.parametrize(("api", "stream"), WAYS)
def test_each_sdk_warms_a_prompt_and_gets_no_output(fleet, gateway, api, stream):
    check_warming(fleet, gateway, api, stream)


def test_engines_see_no_lifetime_and_a_bad_one_is_named(fleet, gateway):
    text, options = words(20), {"prompt_cache_options": {"ttl": "12h"}}
    gateway.chat(text, extra_body=options | {"prompt_cache_retention": "24h"})
    (seen,) = seen_by(fleet, text)
    assert "prompt_cache" not in json.dumps(seen.body)
    with pytest.raises(openai.BadRequestError, match=r"prompt_cache_options.*30m"):
        gateway.chat(text, extra_body={"prompt_cache_options": {"ttl": "soon"}})
    with pytest.raises(anthropic.BadRequestError, match="cache_control"):
        gateway.anthropic().messages.create(
            model="sim", max_tokens=1, messages=user(marked(text, ttl=5))
        )


def test_every_kind_of_mark_outlives_two_turnovers_through_another_gateways_traffic(processes):
    def chat(system, **fields):
        one.chat([{"role": "system", "content": system}, *user(words(40))], max_tokens=1, **fields)

    def message(system, **fields):
        create = one.anthropic().messages.create
        create(model="sim", max_tokens=1, system=system, messages=user(words(40)), **fields)

    ways = [
        lambda text: message(marked(text)),
        lambda text: message(text, cache_control={"type": "ephemeral"}),
        lambda text: chat([{"type": "text", "text": text, **BREAKPOINT}]),
        lambda text: chat(text, prompt_cache_options={"ttl": "30m"}),
        chat,
    ]
    with (
        Fleet(processes, 1, secret=SECRET, blocks=CACHE_TOKENS // 16) as fleet,
        Gateway(fleet) as one,
        Gateway(fleet) as other,
    ):
        where = "--model", "sim", "--server", fleet.server.address
        assert run_kvatlas("pool", "set", "--keep-share", "0.3", *where).returncode == 0
        wait_until(lambda: fleet.client.nodes("sim")[0].capacity_tokens)
        texts = [words(600) for _ in ways]
        for way, text in zip(ways, texts, strict=True):
            way(text)
        for _ in range(2 * CACHE_TOKENS // 1_000):
            other.chat(words(1_000), max_tokens=1)
            time.sleep(0.4)  # the pace of the traffic: a turnover takes 7 s
        assert [cached_share(other, text) > 0.9 for text in texts] == [True] * 4 + [False]
        assert one.metric("renewals_total") == one.metric("renewals_total", result="sent") >= 8
