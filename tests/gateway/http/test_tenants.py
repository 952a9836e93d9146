"""Tenants' limits through real gateways."""

import asyncio
import json
from datetime import datetime

import anthropic
import httpx2
import openai
import pytest
from aiohttp import web

import kvatlas
from tests.gateway.rig import SECRET, Gateway, new_text, user
from tests.support.engines import Fleet
from tests.support.processes import run_kvatlas, wait_until

KEYS = {name: f"{name}-key-of-sixteen-letters" for name in ("search", "billing")}


@pytest.fixture
def fleet(processes):
    with Fleet(processes, 1, secret=SECRET, adapters=("sql",), aliases=("alias",)) as fleet:
        fleet.keys = processes.folder / "keys"
        fleet.keys.write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
        yield fleet


def command(fleet, line):
    ended = run_kvatlas(*line.split(), "--server", fleet.server.address)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_one_budget_holds_across_gateways_and_clients_with_each_sdks_headers(fleet):
    command(fleet, "tenant set search --requests-per-min 3 --tokens-per-min 1000000")
    command(fleet, "pool set --model sim --node-price-per-hour 3600")
    text, key = new_text(), KEYS["search"]
    with (
        Gateway(fleet, api_keys_file=fleet.keys) as one,
        Gateway(fleet, api_keys_file=fleet.keys) as two,
    ):
        headers, _ = one.chat(text, key)
        assert (
            headers["x-ratelimit-limit-requests"],
            headers["x-ratelimit-remaining-requests"],
        ) == ("3", "2")
        fleet.settle()
        assert list(two.chat(text, key, stream=True)[1])
        assert fleet.client.place("sim", [], tenant="search").allowance.requests_left == 0
        with pytest.raises(openai.RateLimitError, match="3 requests a minute") as refused:
            one.chat(text, key)
        assert 0 < int(refused.value.response.headers["retry-after-ms"]) <= 20_000
        with pytest.raises(anthropic.RateLimitError) as refused:
            two.anthropic(key).messages.create(model="sim", max_tokens=1, messages=user(text))
        headers = refused.value.response.headers
        assert headers["anthropic-ratelimit-tokens-limit"] == "1000000" and headers["retry-after"]
        assert datetime.fromisoformat(headers["anthropic-ratelimit-requests-reset"]).tzinfo
        with pytest.raises(kvatlas.RateLimitError):
            fleet.client.place("sim", [], tenant="search")
        assert "x-ratelimit-limit-requests" not in one.chat(text, KEYS["billing"])[0]

    billing, search = json.loads(command(fleet, "status --json"))["pools"][0]["tenants"]
    assert [search[name] for name in ("requests", "refusals", "cached_tokens")] == ["2", "3", "96"]
    assert (
        search["cost"] == pytest.approx(search["node_s"])
        and search["saved"] > billing["saved"] == 0
    )
    assert "SAVED BY HITS" in command(fleet, "status")
    assert fleet.server.metric("kvatlas_tenant_refusals_total") == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_that_hangs_up_is_charged_for_what_was_done(fleet, stream):
    async def hang(seen, http):
        if seen.path == "/v1/chat/completions":
            if stream:
                response = web.StreamResponse()
                await response.prepare(http)
                await response.write(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n' * 30)
            await asyncio.sleep(60)

    fleet.engines[0].before = hang
    with Gateway(fleet, api_keys_file=fleet.keys) as gateway:
        caller = gateway.openai.with_options(api_key=KEYS["search"], timeout=1.5)
        with pytest.raises((openai.APITimeoutError, httpx2.TimeoutException)):
            list(
                caller.chat.completions.create(
                    model="sim", messages=user("a " * 500), stream=stream
                )
            )
        (used,) = wait_until(
            lambda: json.loads(command(fleet, "status --json"))["pools"][0].get("tenants")
        )
    assert int(used["prompt_tokens"]) >= 500 and int(used["output_tokens"]) == 30 * stream


def test_a_tenant_sees_and_uses_only_its_models(fleet):
    command(fleet, "tenant set search --models alias")
    command(fleet, "tenant set billing --models sql")
    with Gateway(fleet, api_keys_file=fleet.keys) as gateway:
        for name, allowed, barred in (
            ("search", ["alias", "sim"], "sql"),
            ("billing", ["sql"], "sim"),
        ):
            assert [
                m.id for m in gateway.openai.with_options(api_key=KEYS[name]).models.list()
            ] == allowed
            gateway.chat("Hello", KEYS[name], model=allowed[-1])
            with pytest.raises(openai.PermissionDeniedError, match="may not use"):
                gateway.chat("Hello", KEYS[name], model=barred)
            with pytest.raises(openai.PermissionDeniedError):
                gateway.openai.with_options(api_key=KEYS[name]).models.retrieve(barred)
    with pytest.raises(kvatlas.PermissionDeniedError):
        fleet.client.place("sim", [], lora="sql", tenant="search")
    exported = command(fleet, "config export")
    command(fleet, "tenant reset search")
    fleet.client.place("sim", [], lora="sql", tenant="search")
    assert "search" not in command(fleet, "tenant list")
    run_kvatlas("config", "apply", "-", "--server", fleet.server.address, stdin=exported)
    assert "- alias" in exported == command(fleet, "config export")


def test_without_a_server_each_router_keeps_to_its_part(fleet):
    command(fleet, "tenant set search --max-concurrent 4")
    with kvatlas.Client(fleet.server.address, secret=SECRET, timeout_s=30) as other:
        for client in (other, fleet.client, other):
            client.place("sim", [], tenant="search").finish()
        fleet.server.kill()
        held = [wait_until(lambda: other.place("sim", [], tenant="search")) for _ in range(2)]
        assert all(placement.degraded for placement in held)
        with pytest.raises(kvatlas.RateLimitError, match="this router's part"):
            other.place("sim", [], tenant="search")
        held[0].finish()
        assert other.place("sim", [], tenant="search") and other.place("sim", [], tenant="billing")
