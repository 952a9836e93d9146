"""A real SGLang that evicts by priority keeps recurring documents among one-off scans."""

import json
import random
from itertools import islice

import pytest

from tests.engine.conftest import RealFleet
from tests.engine.engines import MODEL, Sglang
from tests.gateway.rig import Caller
from tests.support.engines import fetch
from tests.support.processes import free_address, run_kvatlas

pytestmark = pytest.mark.engine

DOCUMENTS, TOKENS, ROUNDS = 4, 96, 8
CACHE_TOKENS = 7 * TOKENS  # a round's documents and scans need eight


def text(rng, tokens):
    return rng.choices(range(1_000, 40_000), k=tokens)


def cached_tokens(gateway, prompt):
    # A caller's own priority must count for nothing, or the scans would stay for good.
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 1, "priority": 2**60}
    status, reply = fetch(f"http://{gateway.address}/v1/completions", body)
    assert status == 200, reply
    return (json.loads(reply)["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def documents_and_then_chats(rng):
    documents = [text(rng, 64) for _ in range(20)]
    for _ in range(800):
        yield (rng.choice(documents) if rng.random() < 0.5 else text(rng, 64)) + text(rng, 1)
    chats = [[]] * 12
    while True:
        number = rng.randrange(len(chats))
        history = chats[number] if rng.random() < 0.6 else []
        chats[number] = history + text(rng, 16 if history else 65)
        yield chats[number]


def hit_rate(gateway, seed):
    """Of the documents' tokens after the first rounds, by the engine's own count."""
    rng, counts = random.Random(seed), []
    documents = [text(rng, TOKENS) for _ in range(DOCUMENTS)]
    for _ in range(ROUNDS):
        for document in documents:
            counts.append(cached_tokens(gateway, document + text(rng, 4)))
            cached_tokens(gateway, text(rng, TOKENS))
    settled = counts[3 * DOCUMENTS :]
    return sum(settled) / len(settled) / TOKENS


def test_recurring_documents_get_more_hits_than_under_lru(processes):
    flags = "--radix-eviction-policy", "priority", "--max-total-tokens", CACHE_TOKENS
    with Sglang(processes, *flags, "--context-length", 512) as engine:
        server = RealFleet(processes, [engine]).server.address
        gateway = Caller(free_address(), MODEL)
        processes.kvatlas("gateway", "--server", server, "--listen", gateway.address)
        gateway.wait_until_ready()
        ours = hit_rate(gateway, seed=1)
        # With no handicap a priority is the time of the last use, which is LRU.
        run_kvatlas("pool", "set", "--server", server, "--model", MODEL, "--weight", "retention=0")
        lru = hit_rate(gateway, seed=2)
    print(f"\nDocuments' tokens cached: {ours:.0%} with retention, {lru:.0%} under LRU")
    assert ours > lru + 0.25


def test_retention_is_as_good_as_lru_soon_after_the_traffic_changes(processes):
    """800 requests on documents among scans, and then short chats. Prompts are scaled down."""
    flags = "--radix-eviction-policy", "priority", "--max-total-tokens", 30 * 64
    # One layer is enough for a cache, and makes two thousand requests quick.
    flags += "--load-format", "dummy", "--json-model-override-args", '{"num_hidden_layers": 1}'
    with Sglang(processes, *flags, "--context-length", 512) as engine:
        server = RealFleet(processes, [engine]).server.address
        gateway = Caller(free_address(), MODEL)
        processes.kvatlas("gateway", "--server", server, "--listen", gateway.address)
        gateway.wait_until_ready()
        prompts = list(islice(documents_and_then_chats(random.Random(1)), 1_400))
        ours = [cached_tokens(gateway, prompt) for prompt in prompts]
        # LRU forgets the documents within the first chats, so it can do without them.
        assert fetch(f"{engine.url}/flush_cache", b"")[0] == 200
        run_kvatlas("pool", "set", "--server", server, "--model", MODEL, "--weight", "retention=0")
        lru = [cached_tokens(gateway, prompt) for prompt in prompts[900:]]
    tokens = sum(map(len, prompts[1_000:]))  # 200 chats turn the cache over about four times
    ours, lru = sum(ours[1_000:]) / tokens, sum(lru[100:]) / tokens
    print(f"\nChats' tokens cached: {ours:.1%} with retention, {lru:.1%} under LRU")
    assert ours > lru - 0.02
