"""Names what is holding a pool's hit rate down, from its recent traffic and its nodes.

Each check wants enough evidence that a cold, idle or lightly used pool raises nothing. None keeps
any state, so a warning clears once its evidence has left the window.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from kvatlas_core.accounting.accounts import MISSING_EVENTS_REQUESTS, Accounts
from kvatlas_core.accounting.totals import Bucket, Tally
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import UNKNOWN_ENGINE, Node, Role, State

_ENOUGH_REQUESTS = 20
_UNTOKENIZED_REQUESTS = 5
_UNPREDICTED_REQUESTS = 8
_UNPREDICTED_SHARE = 1 / 3  # the share of hits; events still in flight explain a smaller one
_WARNING_SHARE = 0.1  # of all prompt tokens
# How long to wait for events. A node's agent sends a heartbeat every second.
_MISSING_EVENTS_S = 3.0
_REGAINED = 0.9  # the share of evicted tokens that a cache of the advised size would keep
_CAP_SLACK = 0.05
_CAP_PLACEMENTS = 50
_DIVERGED_SHARE = 0.25


class Kind(StrEnum):
    CANNOT_SERVE = "cannot_serve"
    NO_NODES = "no_nodes"
    CAPACITY_LOST = "capacity_lost"
    REFUSED_REQUESTS = "refused_requests"
    DEGRADED_REQUESTS = "degraded_requests"
    EJECTED_NODE = "ejected_node"
    SLOW_NODE = "slow_node"
    COLD_NODE = "cold_node"
    THRASHING = "thrashing"
    SATURATED = "saturated"
    GROWING_BACKLOG = "growing_backlog"
    OPEN_EVENT_SOCKETS = "open_event_sockets"
    UNKNOWN_ENGINE = "unknown_engine"
    RETENTION_UNUSED = "retention_unused"
    PROMPT_MISMATCH = "prompt_mismatch"
    NO_TOKENS = "no_tokens"
    NO_EVENTS = "no_events"
    INCOMPLETE_NODE = "incomplete_node"
    CACHE_TOO_SMALL = "cache_too_small"
    OVER_CAP = "over_cap"
    DIVERGING_PROMPTS = "diverging_prompts"


REMEDIES = {
    Kind.CANNOT_SERVE: (
        "Each node's state says what it needs. `kvatlas version list` shows which versions serve."
    ),
    Kind.NO_NODES: (
        "Start an engine and its agent. If the model is retired, `kvatlas pool forget` stops "
        "requests from waiting for it."
    ),
    Kind.CAPACITY_LOST: "Each node's state says what it needs.",
    Kind.REFUSED_REQUESTS: (
        "The routers' errors give the cause: no node is eligible, or the pool is too busy or "
        "past a limit."
    ),
    Kind.DEGRADED_REQUESTS: (
        "Routers had no answer in time, or no agent is heard. Check the servers' CPU, and the "
        "network between them and the routers and agents."
    ),
    Kind.EJECTED_NODE: (
        "Read the engine's log, and check that routers can reach its address. The node gets a "
        "request now and then, and is back once those succeed."
    ),
    Kind.SLOW_NODE: (
        "`kvatlas requests --slowest --node NODE` shows where its time goes. Check its GPU's "
        "clocks, and whether it gets requests that bypass kvatlas."
    ),
    Kind.COLD_NODE: (
        "A new or restarted node warms up by itself. Otherwise check that its engine has prefix "
        "caching on and as much KV memory as the others."
    ),
    Kind.THRASHING: (
        "Add nodes, or a CPU tier of about three times the GPU's cache. Until then, admission "
        "`auto` keeps as many conversations cached as fit."
    ),
    Kind.SATURATED: (
        "Add nodes, or give the engines more slots (--max-num-seqs, --max-running-requests) if "
        "their KV cache has room."
    ),
    Kind.GROWING_BACKLOG: (
        "Add nodes. Until then, `kvatlas pool set --admission fair` refuses early what would wait "
        "too long."
    ),
    Kind.OPEN_EVENT_SOCKETS: (
        "In the engine's --kv-events-config, put endpoint and replay_endpoint on "
        "tcp://127.0.0.1:PORT, and restart it. The agent finds them there by itself."
    ),
    Kind.UNKNOWN_ENGINE: (
        "If a proxy hides an engine that kvatlas supports, run `kvatlas agent` for it with "
        "--engine-kind. Otherwise its load is not read, and only chats and completions are placed "
        "by prefix."
    ),
    Kind.RETENTION_UNUSED: (
        "To have kvatlas say which prompts to keep, start the engine without "
        "--enable-priority-scheduling, and give priorities to kvatlas's own queue instead."
    ),
    Kind.PROMPT_MISMATCH: (
        "Give the router the engine's own tokenizer and chat template, with the same special "
        "tokens. Pass each request's cache salt and LoRA name, and use one key secret everywhere."
    ),
    Kind.NO_TOKENS: (
        "Have the router pass each prompt's token ids. The gateway gets them from the engines' "
        "/tokenize, and logs why that fails."
    ),
    Kind.NO_EVENTS: (
        "Start the engine with prefix caching and KV events on (--kv-events-config). If its "
        "agent has --events, check that this is the engine's endpoint."
    ),
    Kind.INCOMPLETE_NODE: (
        "Traffic brings the claims back as blocks are reused; resetting the engine's prefix cache "
        "does so at once. Give the engine a replay endpoint, so that lost events can be fetched."
    ),
    Kind.CACHE_TOO_SMALL: "Add nodes, give the engines more KV memory, or add a CPU tier.",
    Kind.OVER_CAP: (
        "The cap binds only while another node is eligible. Check for nodes that are down or "
        "draining, and for requests that name nodes, a version or an adapter that few nodes have."
    ),
    Kind.DIVERGING_PROMPTS: (
        "Put the fixed part of the prompt first, and timestamps, ids and user data after it."
    ),
}


class PoolWarning(NamedTuple):
    kind: Kind
    message: str
    nodes: tuple[str, ...] = ()
    needed_tokens: int = 0
    outage: bool = False  # the pool cannot serve, or has lost much of its capacity
    own_remedy: str = ""  # in place of its kind's. `{model}` stands for the pool's name


def diagnose(fleet: Fleet, accounts: Accounts, max_share: float, now: float) -> list[PoolWarning]:
    recent = accounts.recent()
    states = {node: node.health.describe()[0] for node in fleet.nodes.values()}
    capacity = capacity_tokens(fleet)
    without_events = _nodes_missing_events(accounts, states, now)
    incomplete = [node for node, state in states.items() if state is State.INCOMPLETE]
    # A node whose cache is not known makes repeated prompts look evicted.
    unknown_caches = [
        n for n, state in states.items() if state is not State.READY or not n.info.groups
    ]
    caches_are_known = (
        sum(recent.by_node[node.id] for node in unknown_caches) * 10 <= recent.placements
    )

    warnings = list(_unpredicted_hits(recent))
    if not warnings and caches_are_known:
        warnings += _never_found(recent, capacity) or _cache_too_small(recent, capacity)
    # With a prompt mismatch, prompts that look new may be cached, and so rightly cause no events.
    mismatch = any(warning.kind is Kind.PROMPT_MISMATCH for warning in warnings)
    warnings += _no_events([node for node in without_events if not (mismatch and node.info.groups)])
    warnings += _no_tokens(recent)
    warnings += _incomplete(incomplete)
    warnings += _over_cap(recent, max_share, fleet)
    warnings += _diverging(recent)
    return [*_open_sockets(fleet), *_unknown_engines(fleet), *warnings]


def capacity_tokens(fleet: Fleet) -> int:
    """The total size of the GPU caches that take traffic.

    For an engine that reports no capacity, its current contents are counted.
    """
    return sum(
        (node.load.engine and node.load.engine.capacity_tokens) or fleet.gpu_tokens(node)
        for node in fleet.nodes.values()
        if node.health.trusted
        and not (node.health.drained or node.health.ejected)
        and node.info.role is not Role.DECODE
    )


def _open_sockets(fleet: Fleet) -> Iterator[PoolWarning]:
    if nodes := [node for node in fleet.nodes.values() if node.info.engine.open_event_sockets]:
        subject = "one node" if len(nodes) == 1 else f"{len(nodes):,} nodes"
        message = f"Other hosts can read the prompts of {subject} from open event sockets."
        yield PoolWarning(Kind.OPEN_EVENT_SOCKETS, message, node_ids(nodes))


def _unknown_engines(fleet: Fleet) -> Iterator[PoolWarning]:
    if nodes := [node for node in fleet.nodes.values() if node.info.engine.kind == UNKNOWN_ENGINE]:
        subject = "one node" if len(nodes) == 1 else f"{len(nodes):,} nodes"
        message = f"The engine of {subject} is of a kind that kvatlas does not know."
        yield PoolWarning(Kind.UNKNOWN_ENGINE, message, node_ids(nodes))


def _unpredicted_hits(recent: Tally) -> Iterator[PoolWarning]:
    tokens = recent.unpredicted_tokens
    share = tokens / max(tokens + recent.confirmed_tokens, 1)
    if (
        recent.unpredicted >= _UNPREDICTED_REQUESTS
        and share >= _UNPREDICTED_SHARE
        and tokens >= _WARNING_SHARE * recent.prompt_tokens
    ):
        yield _mismatch(f"The index did not predict {share:.0%} of the hits that engines report")


def _never_found(recent: Tally, capacity: int) -> list[PoolWarning]:
    """Detect a prompt mismatch when engines report no counts of cached tokens.

    The sign is that prompts repeat soon enough to be cached, yet almost never match in the index.
    """
    near = sum(n for distance, n in recent.evicted_by_distance.items() if 2 * distance <= capacity)
    if (
        recent.settled - recent.reported >= _ENOUGH_REQUESTS
        and near >= 2 * _WARNING_SHARE * recent.prompt_tokens
        and recent.claimed_tokens * 50 < near
    ):
        return [_mismatch("Prompts repeat and the caches have room, yet no node holds them")]
    return []


def _mismatch(symptom: str) -> PoolWarning:
    causes = "a tokenizer or template mismatch, or a different key secret or salt"
    return PoolWarning(Kind.PROMPT_MISMATCH, f"{symptom}: {causes}.")


def _no_tokens(recent: Tally) -> Iterator[PoolWarning]:
    """Warn of requests without tokens. They fill no bucket, so the hit rate would not show them."""
    if recent.settled >= _ENOUGH_REQUESTS and not recent.prompt_tokens:
        message = "Requests come without their tokens, so they are placed by session and load only."
        yield PoolWarning(Kind.NO_TOKENS, message)
    elif recent.untokenized >= max(_UNTOKENIZED_REQUESTS, _WARNING_SHARE * recent.placements):
        count = f"{recent.untokenized:,} of {recent.placements:,} requests"
        message = f"{count} came without their tokens, so they were placed by their session only."
        yield PoolWarning(Kind.NO_TOKENS, message)


def _cache_too_small(recent: Tally, capacity: int) -> list[PoolWarning]:
    evicted = recent.buckets[Bucket.EVICTED]
    share = evicted / max(recent.prompt_tokens, 1)
    if recent.settled < _ENOUGH_REQUESTS or share < _WARNING_SHARE:
        return []
    needed = regained = 0
    for distance, tokens in sorted(recent.evicted_by_distance.items()):
        if regained < _REGAINED * evicted:
            needed, regained = distance, regained + tokens
    if needed <= capacity:
        return []  # lost to a restart or a reset, which no larger cache would survive
    message = (
        f"{share:.0%} of prompt tokens were evicted before their reuse. The GPU caches hold "
        f"{capacity:,} tokens in all; about {needed:,} would keep most of them."
    )
    return [PoolWarning(Kind.CACHE_TOO_SMALL, message, needed_tokens=needed)]


def _nodes_missing_events(accounts: Accounts, states: dict[Node, State], now: float) -> list[Node]:
    return [
        node
        for node, missing in accounts.missing_events.items()
        if states.get(node) in (State.READY, State.INCOMPLETE)
        and missing.sequence == node.sequence
        and missing.requests >= MISSING_EVENTS_REQUESTS
        and now - missing.due_at >= _MISSING_EVENTS_S
    ]


def _no_events(nodes: list[Node]) -> Iterator[PoolWarning]:
    if nodes:
        subject = "One engine serves" if len(nodes) == 1 else f"{len(nodes):,} engines serve"
        message = f"{subject} new prompts without sending cache events."
        yield PoolWarning(Kind.NO_EVENTS, message, node_ids(nodes))


def _incomplete(nodes: list[Node]) -> Iterator[PoolWarning]:
    if nodes:
        subject = "One node" if len(nodes) == 1 else f"{len(nodes):,} nodes"
        reason = nodes[0].health.incomplete if len(nodes) == 1 else "each node's state says why"
        message = f"{subject} may hold more than the index knows: {reason}."
        yield PoolWarning(Kind.INCOMPLETE_NODE, message, node_ids(nodes))


def _over_cap(recent: Tally, max_share: float, fleet: Fleet) -> Iterator[PoolWarning]:
    peers = sum(
        n.info.role is not Role.DECODE and fleet.serves(n, "") for n in fleet.nodes.values()
    )
    if recent.placements < _CAP_PLACEMENTS or peers < 2:
        return
    # The cap applies under load only, so only placements that found the node busy count.
    for node_id, crowded in recent.crowded.items():
        if crowded / recent.placements > max(max_share, 1 / peers) + _CAP_SLACK:
            share = recent.by_node[node_id] / recent.placements
            message = (
                f"One busy node takes {share:.0%} of the requests; the cap is {max_share:.0%}."
            )
            yield PoolWarning(Kind.OVER_CAP, message, (node_id,))


def _diverging(recent: Tally) -> Iterator[PoolWarning]:
    share = recent.diverged / max(recent.placements, 1)
    if recent.placements >= _ENOUGH_REQUESTS and share >= _DIVERGED_SHARE:
        message = f"{share:.0%} of prompts repeat earlier text, but diverge in their first tokens."
        yield PoolWarning(Kind.DIVERGING_PROMPTS, message)


def node_ids(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(sorted(node.id for node in nodes))
