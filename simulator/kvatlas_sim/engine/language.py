"""A toy tokenizer, chat template and model. A reply tokenizes back to the tokens generated."""

import json
import math
import random
import re
import zlib
from collections import Counter
from typing import Any

import msgspec

VOCABULARY = 50_000
TURN_START, TURN_END = 1, 2
_FIRST_ORDINARY = 16
_DIMENSIONS = 64
_PIECE = re.compile(r"\s*(?:\w+|[^\w\s])")
_WORDS = [start + end for start in ("ka", "lo", "mi", "nu") for end in ("ra", "ve", "shi", "to")]


class Function(msgspec.Struct):
    name: str
    arguments: str = ""
    parameters: dict[str, Any] = {}
    description: str | None = None


class Tool(msgspec.Struct):
    """A tool on offer, the choice of one, or a call of one."""

    function: Function


class ChatMessage(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[Tool] | None = None
    reasoning: str | None = None  # what the template renders
    reasoning_content: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            said = [str(part.get("text", part)) for part in self.content]
        else:
            said = [self.content or ""]
        calls = [call.function.name + call.function.arguments for call in self.tool_calls or []]
        return " ".join([self.reasoning or "", *said, *calls])


def split(text: str) -> list[str]:
    """A piece per token: a word or a mark, with the space before it."""
    return _PIECE.findall(text)


def tokenize(text: str) -> list[int]:
    pieces = (piece.strip().encode() for piece in split(text))
    return [_FIRST_ORDINARY + zlib.crc32(p) % (VOCABULARY - _FIRST_ORDINARY) for p in pieces]


_WORD_OF_TOKEN = {tokenize(word)[0]: word for word in _WORDS}


def apply_template(
    messages: list[ChatMessage], tools: list[Tool] | None, add_generation_prompt: bool
) -> list[int]:
    offer = [ChatMessage("tools", msgspec.json.encode(tools).decode())] if tools else []
    tokens = []
    for message in offer + messages:
        tokens += [TURN_START, *tokenize(message.role), *tokenize(message.text), TURN_END]
    return [*tokens, TURN_START, *tokenize("assistant")] if add_generation_prompt else tokens


def embed(text: str) -> list[float]:
    """A unit vector that counts words."""
    counts = Counter(token % _DIMENSIONS for token in tokenize(text))
    length = math.hypot(*counts.values()) or 1
    return [counts[index] / length for index in range(_DIMENSIONS)]


def similarity(text: str, other: str) -> float:
    return sum(a * b for a, b in zip(embed(text), embed(other), strict=True))


def say(length: int, chance: random.Random, said: int = 0) -> str:
    """What follows the first `said` words."""
    return " " * bool(said) + " ".join(chance.choices(_WORDS, k=said + length)[said:])


def detokenize(tokens: list[int]) -> str:
    """Only the model's own words can be spelled."""
    pieces = (f"{_WORD_OF_TOKEN[t]} " if t in _WORD_OF_TOKEN else f"<{t}>" for t in tokens)
    return "".join(pieces).rstrip()


def count_said(tokens: list[int]) -> int:
    """How many of a prompt's last tokens are the model's own words."""
    others = (n for n, token in enumerate(reversed(tokens)) if token not in _WORD_OF_TOKEN)
    return next(others, len(tokens))


def make_arguments(function: Function, chance: random.Random) -> str:
    """A word for each required parameter, whatever its declared type."""
    required = function.parameters.get("required")
    names = required if isinstance(required, list) else []
    return json.dumps({str(name): say(1, chance) for name in names})
