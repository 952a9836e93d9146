"""The agent, server and client against real vLLM engines."""

import contextlib
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from kvatlas_sim.demo.report import table
from kvatlas_sim.demo.routers import CallResult
from tests.support.processes import wait_until

pytestmark = pytest.mark.engine

CONVERSATIONS, TURNS = 8, 4
WORDS = ["river", "stone", "market", "winter", "engine", "letter", "garden", "bridge", "music"]


def words(chance, count):
    return " ".join(chance.choices(WORDS, k=count))


class Chats:
    """Conversations with two system prompts and a document each, the same in every run.

    A salt that has not been used makes a run start cold.
    """

    def __init__(self, fleet, salt, place):
        self._fleet, self._salt, self._place = fleet, salt, place
        chance = random.Random(0)
        self.systems = [
            {"role": "system", "content": f"You sort notes on these subjects: {words(chance, 64)}."}
            for _ in range(2)
        ]
        self._histories = [[self.systems[number % 2]] for number in range(CONVERSATIONS)]
        self.outcomes, self.predictions = [], []

    def run(self, callers):
        """Each caller has its share of the conversations, and takes their turns in a shuffle."""

        def call(caller):
            chance = random.Random(caller + 1)
            numbers = list(range(CONVERSATIONS))[caller * share : (caller + 1) * share] * TURNS
            for number in chance.sample(numbers, len(numbers)):
                if callers == 1:
                    self._fleet.settle()
                self._take_turn(number, chance)

        share = CONVERSATIONS // callers
        with ThreadPoolExecutor(callers) as threads:
            list(threads.map(call, range(callers)))
        return self.outcomes

    def _take_turn(self, number, chance):
        messages = self._histories[number]
        notes = words(chance, 160 if len(messages) == 1 else 24)
        messages.append({"role": "user", "content": f"What is in these notes? {notes}"})
        tokens = self._fleet.engines[number % 2].tokenize(messages)
        started = time.perf_counter()
        session = f"{self._salt}-{number}"
        with self._place(self._fleet.model, tokens, session=session, salt=self._salt) as placement:
            text, first_token_at, cached = chat(self._fleet.model, placement, messages, self._salt)
        messages.append({"role": "assistant", "content": text})
        waited = first_token_at - started
        self.outcomes.append(CallResult(placement.endpoint, len(tokens), cached, waited, reply=[]))
        self.predictions.append(placement.cached_tokens)


def chat(model, placement, messages, salt):
    text, first_token_at = "", None
    with openai.OpenAI(base_url=f"{placement.endpoint}/v1", api_key="none") as engine:
        for chunk in engine.chat.completions.create(
            model=model,
            messages=messages,
            max_tokens=6,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"cache_salt": salt},
        ):
            if first_token_at is None:
                first_token_at = time.perf_counter()
                placement.first_token()
            text += "".join(choice.delta.content or "" for choice in chunk.choices)
    cached = chunk.usage.prompt_tokens_details.cached_tokens
    placement.finish(cached_tokens=cached)
    return text, first_token_at, cached


def test_an_engine_url_is_enough_to_discover_model_events_and_capacity(real_fleet):
    for engine in real_fleet.engines:
        engine.prefill(list(range(100, 170)), "discovery")
    real_fleet.settle()
    for engine in real_fleet.engines:
        status = real_fleet.status_of(engine)
        assert status.cached_tokens >= 2 * engine.block_size
        assert abs(status.capacity_tokens - engine.blocks * engine.block_size) <= engine.block_size


def test_every_placement_predicts_the_engines_own_count(real_fleet):
    chats = Chats(real_fleet, "predicted", real_fleet.client.place)
    # One request at a time gives no reason to use both engines, so each gets a system prompt.
    for engine, system in zip(real_fleet.engines, chats.systems, strict=True):
        engine.prefill(engine.tokenize([system]), "predicted")
    outcomes = chats.run(callers=1)
    assert chats.predictions == [outcome.cached_tokens for outcome in outcomes]
    assert all(chats.predictions)
    assert len({outcome.endpoint for outcome in outcomes}) == 2


def test_placed_requests_hit_more_than_round_robin(real_fleet, capsys):
    engines = itertools.cycle(real_fleet.engines)

    def in_turn(*_, **__):
        unreported = {"first_token": lambda: None, "finish": lambda cached_tokens: None}
        choice = SimpleNamespace(endpoint=next(engines).url, cached_tokens=None, **unreported)
        return contextlib.nullcontext(choice)

    placed = Chats(real_fleet, "placed", real_fleet.client.place).run(callers=2)
    dealt = Chats(real_fleet, "dealt", in_turn).run(callers=2)
    with capsys.disabled():
        print("\n" + table({"kvatlas": placed, "round-robin": dealt}))
    assert sum(o.cached_tokens for o in placed) > sum(o.cached_tokens for o in dealt)


def test_overlap_stays_exact_through_copies_a_reset_a_crash_and_evictions(real_fleet):
    engine, agent = real_fleet.engines[1], real_fleet.agents[1]
    node = real_fleet.status_of(engine).node
    prompt = list(range(200, 264))

    def predicted_and_found():
        real_fleet.settle()
        overlaps = real_fleet.client.overlap(real_fleet.model, prompt, salt="exact")
        return overlaps[node].cached_tokens, engine.prefill(prompt, "exact")

    assert [predicted_and_found() for _ in range(3)] == [(0, 0), (32, 32), (32, 32)]

    wait_until(lambda: engine.post("/reset_prefix_cache")["success"])
    engine.prefill([7], "exact")  # An idle engine withholds the news of a reset.
    assert predicted_and_found() == (0, 0)

    agent.kill()
    prompt += range(300, 340)
    engine.prefill(prompt, "exact")
    agent.start()
    assert predicted_and_found() == (96, 96)

    # Of the 79 usable blocks, these leave two to the prompt: its head.
    engine.prefill([8] * 39 * engine.block_size, "exact")
    engine.prefill([9] * 38 * engine.block_size, "exact")
    assert predicted_and_found() == (64, 64)
