"""Which nodes may take a request. The server, the client and the routers share this rule."""

import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import Final, NamedTuple

from kvatlas_core.fleet.node import Role

_UNKNOWN_CONTEXT: Final = sys.maxsize


class Candidate(NamedTuple):
    """The facts about a node that decide its eligibility."""

    id: str
    role: Role
    version: str
    serving: bool  # its version serves the requests that pin no version
    adapters: frozenset[str] | None  # None if its engine does not list them, so it may have any
    context_tokens: int  # 0 if unknown
    barred: str  # "down", "stale" or "draining"; empty if it takes traffic
    ejected: bool
    silent: bool


class Needs(NamedTuple):
    """The facts about a request that decide eligibility. Equal needs can share one result."""

    role: Role | None = None  # BOTH, or PREFILL or DECODE if disaggregated; None for any role
    version: str = ""  # empty means the serving versions
    lora: str = ""
    nodes: frozenset[str] = frozenset()  # empty means all
    context_tokens: int = 0  # from `needed_context`


def eligible(candidates: Sequence[Candidate], needs: Needs) -> list[Candidate]:
    """The nodes to choose among, in the order given.

    Nodes whose agents are silent are a last resort. If all agents are silent, they have more likely
    lost their connection to the server than their engines. Ejected nodes come after even those,
    since a node that fails some requests is better than no node.
    """
    reasons = exclusions(candidates, needs)
    allowed = [node for node, reason in zip(candidates, reasons, strict=True) if not reason]
    allowed = [node for node in allowed if not node.ejected] or allowed
    return [node for node in allowed if not node.silent] or allowed


def exclusions(candidates: Sequence[Candidate], needs: Needs) -> list[str]:
    """For each node, the reason why it is not eligible, or an empty string if it is."""
    decodable: set[str] = set()
    if needs.role is Role.PREFILL:
        decoding = needs._replace(role=Role.DECODE)
        decodable = {node.version for node in candidates if not _exclusion(node, decoding, ())}
    return [_exclusion(node, needs, decodable) for node in candidates]


def context_sizes(candidates: Iterable[Candidate]) -> list[int]:
    """The pool's distinct context lengths, ascending. An unknown length counts as unlimited."""
    return sorted({node.context_tokens or _UNKNOWN_CONTEXT for node in candidates})


def needed_context(sizes: list[int], prompt_tokens: int, max_tokens: int) -> int:
    """The smallest of `sizes` that leaves room for `max_tokens` of output, and at least for one.

    A prompt that fits none goes to the largest, since only the engine can truncate it, or reject it
    with the error that its callers expect.
    """
    tokens = prompt_tokens + max(max_tokens, 1)
    return sizes[min(bisect_left(sizes, tokens), len(sizes) - 1)] if sizes else 0


def _exclusion(node: Candidate, needs: Needs, decodable_versions: Collection[str]) -> str:
    if needs.nodes and node.id not in needs.nodes:
        return "not among the caller's nodes"
    if node.barred:
        return node.barred
    if not (node.version == needs.version if needs.version else node.serving):
        return f"at version {node.version!r}"
    if needs.lora and node.adapters is not None and needs.lora not in node.adapters:
        return f"without adapter {needs.lora!r}"
    if 0 < node.context_tokens < needs.context_tokens:
        return f"with a context of only {node.context_tokens:,} tokens"
    if needs.role is not None and node.role is not needs.role and node.role is not Role.BOTH:
        advice = " (ask for a pair)" if needs.role is Role.BOTH else ""
        return f"for {node.role.name.lower()} only{advice}"
    if needs.role is Role.PREFILL and node.version not in decodable_versions:
        return "without a decode node of the same version"
    return ""
