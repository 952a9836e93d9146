"""The demo's workload: chats that share a few system prompts and each bring a document.

While the demo keeps serving, a batch job also sends a burst now and then, which has to queue.
"""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from kvatlas_sim.engine.language import VOCABULARY

CONVERSATIONS_PER_S = 8
SYSTEM_PROMPT_SHARES = (0.6, 0.3, 0.1)
SYSTEM_PROMPT_TOKENS = 400
DOCUMENT_TOKENS = (200, 1000)
QUESTION_TOKENS = (20, 120)
REPLY_TOKENS = (8, 32)
TURNS = (1, 7)
THINKING_S = (0.05, 0.4)
BURST_EVERY_S = 40
BURST_REQUESTS = 80
BURST_PROMPT_TOKENS = 2_000


class Turn(NamedTuple):
    pause_s: float  # Since the last reply.
    tokens: list[int]  # What the turn adds to the prompt.
    reply_tokens: int


class Conversation(NamedTuple):
    session: str
    gap_s: float  # Since the start of the conversation before.
    turns: list[Turn]


def conversations(seed: int) -> Iterator[Conversation]:
    """Poisson arrivals without end, the same for the same seed."""
    chance = random.Random(seed)

    def text(length: int) -> list[int]:
        return chance.choices(range(VOCABULARY), k=length)

    def turn(pause_s: float, context: list[int]) -> Turn:
        question = text(chance.randint(*QUESTION_TOKENS))
        return Turn(pause_s, context + question, chance.randint(*REPLY_TOKENS))

    system_prompts = [text(SYSTEM_PROMPT_TOKENS) for _ in SYSTEM_PROMPT_SHARES]
    for number in itertools.count():
        (system_prompt,) = chance.choices(system_prompts, SYSTEM_PROMPT_SHARES)
        turns = [turn(0, system_prompt + text(chance.randint(*DOCUMENT_TOKENS)))]
        turns += [turn(chance.uniform(*THINKING_S), []) for _ in range(1, chance.randint(*TURNS))]
        yield Conversation(f"chat-{number}", chance.expovariate(CONVERSATIONS_PER_S), turns)


def bursts(seed: int) -> Iterator[Conversation]:
    """Requests that share nothing, many at once. The first burst comes soon."""
    chance = random.Random(f"bursts {seed}")
    for number in itertools.count():
        gap_s = 0 if number % BURST_REQUESTS else BURST_EVERY_S if number else BURST_EVERY_S / 4
        prompt = chance.choices(range(VOCABULARY), k=BURST_PROMPT_TOKENS)
        yield Conversation(f"job-{number}", gap_s, [Turn(0, prompt, REPLY_TOKENS[0])])
