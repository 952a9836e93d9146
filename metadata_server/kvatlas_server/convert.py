"""Messages to and from the core's objects. Everything that comes in is checked here."""

import math
import os
import re
from functools import lru_cache
from typing import Final

from kvatlas import (
    InvalidRequestError,
    KvatlasError,
    LimitError,
    NoEligibleNodeError,
    OverloadedError,
    RateLimitError,
)
from kvatlas_core.accounting.seen_prompts import SKETCH_END, sketch
from kvatlas_core.admission import queue
from kvatlas_core.fleet.load import EngineLoad
from kvatlas_core.fleet.miss import Miss
from kvatlas_core.fleet.node import EngineInfo, Eviction, Node, NodeInfo, Role
from kvatlas_core.fleet.request import (
    DEFAULT_LEASE_S,
    DIGEST_BYTES,
    MARK_TOKENS,
    MAX_LEASE_S,
    MAX_LIFETIME_S,
    MAX_MARKS,
    MAX_MESSAGES,
    MAX_PROMPT_TOKENS,
    MAX_REQUEST_ID,
    MAX_TOOLS,
    MAX_WAIT_S,
    Mark,
    PromptParts,
    Request,
    Rival,
)
from kvatlas_core.index import Match
from kvatlas_core.index.planes import Group, Tier
from kvatlas_core.keys import GRAIN, KEY_BYTES, chain_keys, pack_tokens, root_seed
from kvatlas_core.placement import filters
from kvatlas_core.placement.offers import Offer, PlacementResult
from kvatlas_core.tenants.quota import QuotaExceededError
from kvatlas_proto.v1 import router_pb2, types_pb2, uplink_pb2

MAX_NAME: Final = 1024
MAX_FALLBACKS: Final = 16
_MAX_RIVALS: Final = 16
_MAX_LISTED: Final = 16_384  # nodes in a subset, adapters on a node
_MAX_MEDIA: Final = 4_096


def read_prompt(prompt: router_pb2.Prompt, secret: bytes) -> Request:
    tokens = prompt.tokens
    keys, length = prompt.keys, prompt.length
    if (longest := max(length, len(tokens))) > MAX_PROMPT_TOKENS:
        raise LimitError(f"the prompt has {longest:,} tokens; at most {MAX_PROMPT_TOKENS:,} fit")
    lora = checked_name(prompt.lora, "lora")
    if tokens:
        if keys:
            raise InvalidRequestError("a prompt has either tokens or keys, not both")
        if len(prompt.media) > _MAX_MEDIA:
            raise LimitError(f"a prompt may have at most {_MAX_MEDIA:,} media items")
        seed = root_seed(lora, checked_name(prompt.salt, "salt"), secret)
        media = [(item.offset, item.id) for item in prompt.media]
        try:
            return Request(chain_keys(pack_tokens(tokens[:]), seed, media), len(tokens), lora)
        except ValueError as error:
            raise InvalidRequestError(str(error)) from None
    if len(keys) != length // GRAIN * KEY_BYTES:
        raise InvalidRequestError(
            f"{length} tokens need {length // GRAIN} keys of 8 bytes, but {len(keys)} bytes came"
        )
    if keys and (prompt.salt or prompt.media):
        raise InvalidRequestError("salt and media go with tokens; keys already include them")
    return Request(keys, length, lora)


def read_place(place: router_pb2.PlaceRequest, secret: bytes, router: str) -> Request:
    prompt = place.prompt
    request = read_prompt(prompt, secret)
    request.version = checked_name(place.version, "version")
    request.session = checked_name(place.session, "session")
    request.zone = checked_name(place.zone, "zone")
    request.booking_id = checked_name(place.booking_id, "booking_id") or os.urandom(12).hex()
    request.lease_s = read_lease(place.lease_ms)
    request.pair, request.stream, request.costs = place.pair, place.stream, place.costs
    request.sketch = prompt.sketch or _sketch_of(prompt, secret)
    request.fallbacks = min(place.fallbacks, MAX_FALLBACKS)
    request.router, request.max_tokens = router, place.max_tokens
    if place.wait_ms:
        request.wait_s = min(place.wait_ms / 1000, MAX_WAIT_S)
        request.waited_s = min(place.waited_ms / 1000, request.wait_s)
        request.priority = place.priority
    request.tenant = checked_name(place.tenant, "tenant")
    request.is_repeat = place.repeat
    if place.rivals:
        request.rivals = tuple(
            Rival(
                checked_name(each.name, "a rival"),
                _seconds(each.delay_ms),
                frozenset(each.versions),
            )
            for each in place.rivals[:_MAX_RIVALS]
        )
    if place.HasField("offer_ms"):
        request.offer_s = _seconds(place.offer_ms)
    if place.request_id:
        request.request_id = checked_name(place.request_id, "request_id", MAX_REQUEST_ID)
    request.tokenize_s, request.router_wait_s = (
        _seconds(place.tokenize_ms),
        _seconds(place.router_wait_ms),
    )
    if place.HasField("parts"):
        request.parts = _read_parts(place.parts)
        request.turn = checked_name(place.turn, "turn")
        request.compared_turn = checked_name(place.compared_turn, "compared_turn")
    if place.marks:
        request.marks = _read_marks(place, request.tokens)
    if place.nodes:
        if len(place.nodes) > _MAX_LISTED:
            raise LimitError(f"a request may name at most {_MAX_LISTED:,} nodes")
        request.nodes = frozenset(checked_name(node, "a node id") for node in place.nodes)
    return request


def _read_parts(parts: router_pb2.Parts) -> PromptParts:
    read = PromptParts(parts.system, parts.tools, parts.messages, parts.first_message)
    for digests, most in ((read.system, 1), (read.tools, MAX_TOOLS), (read.messages, MAX_MESSAGES)):
        if len(digests) % DIGEST_BYTES or len(digests) > most * DIGEST_BYTES:
            raise InvalidRequestError(
                f"parts has digests of {DIGEST_BYTES} bytes each: one for the system text, and "
                f"one each for at most {MAX_TOOLS} tools and {MAX_MESSAGES:,} messages"
            )
    return read


def _read_marks(place: router_pb2.PlaceRequest, prompt_tokens: int) -> tuple[Mark, ...]:
    if len(place.marks) > MAX_MARKS or any(mark.tokens > prompt_tokens for mark in place.marks):
        raise InvalidRequestError(f"a prompt may have {MAX_MARKS} marks, and none past its end")
    marks = [mark for mark in place.marks if mark.tokens >= MARK_TOKENS]
    return tuple(Mark(mark.tokens, min(mark.lifetime_s, MAX_LIFETIME_S)) for mark in marks)


def _seconds(ms: float) -> float:
    """0 for what is no time, such as NaN."""
    return min(ms / 1000, MAX_WAIT_S) if ms > 0 else 0.0


def read_overlap(overlap: router_pb2.OverlapRequest, secret: bytes) -> Request:
    request = read_prompt(overlap.prompt, secret)
    request.version = overlap.version
    return request


def _sketch_of(prompt: router_pb2.Prompt, secret: bytes) -> int:
    if not prompt.tokens:
        return 0
    seed = root_seed(prompt.lora, prompt.salt, secret)
    return sketch(pack_tokens(prompt.tokens[:SKETCH_END]), seed)


def read_lease(lease_ms: int) -> float:
    return min(lease_ms / 1000, MAX_LEASE_S) or DEFAULT_LEASE_S


def read_info(info: uplink_pb2.NodeInfo, registry_id: int) -> NodeInfo:
    if len(info.adapters) > _MAX_LISTED:
        raise LimitError(f"a node may list at most {_MAX_LISTED:,} adapters")
    adapters = frozenset(checked_name(name, "an adapter") for name in info.adapters)
    return NodeInfo(
        endpoint=checked_name(info.endpoint, "endpoint"),
        dp_rank=info.dp_rank if info.HasField("dp_rank") else None,
        role=Role(info.role),
        zone=checked_name(info.zone, "zone"),
        version=checked_name(info.version, "version") or "default",
        adapters=adapters if info.adapters_known else None,
        groups=tuple(Group(group.stride, group.window) for group in info.groups),
        slack_tokens=info.slack_tokens,
        applied_revision=info.applied.revision if info.applied.registry_id == registry_id else 0,
        engine=_read_engine(info.engine),
        chunk_grains=tuple(info.chunk_grains[: len(Tier)]),
        shared_store=checked_name(info.shared_store, "the shared store"),
        shared_store_ttl_s=max(1.0, info.shared_store_ttl_s),
    )


def _read_engine(engine: types_pb2.Engine) -> EngineInfo:
    if len(engine.served_names) > _MAX_LISTED:
        raise LimitError(f"a node may list at most {_MAX_LISTED:,} names")
    checked_name(engine.release, "the engine's release")
    checked_name(engine.tokenizer, "the engine's tokenizer")
    return EngineInfo(
        kind=checked_name(engine.kind, "the engine's kind"),
        served_names=tuple(checked_name(name, "a served name") for name in engine.served_names),
        context_tokens=engine.context_tokens,
        local_rank=engine.local_rank if engine.HasField("local_rank") else None,
        eviction=Eviction(engine.eviction),
        no_events=engine.no_events,
        open_event_sockets=engine.open_event_sockets,
    )


def read_load(load: types_pb2.Load) -> EngineLoad:
    usage = min(max(load.kv_usage, 0.0), 1.0) if math.isfinite(load.kv_usage) else 0.0
    return EngineLoad(load.running, load.waiting, usage, load.capacity_tokens)


def checked_name(name: str, field: str, most: int = MAX_NAME) -> str:
    if len(name) > most:
        raise InvalidRequestError(f"{field} is longer than {most} characters")
    return name


def required_name(name: str, field: str) -> str:
    if not name:
        raise InvalidRequestError(f"{field} is missing")
    if re.search(r"[\x00-\x1f\x7f-\x9f]", checked_name(name, field)):
        raise InvalidRequestError(f"{field} {name!r} has a control character")
    return name


def refusal(
    model: str, error: filters.NoCandidatesError | queue.QueueRejectedError | QuotaExceededError
) -> KvatlasError:
    if isinstance(error, QuotaExceededError):
        return RateLimitError(f"{error} for {model!r}", error.retry_after_s, error.allowance)
    if isinstance(error, queue.QueueRejectedError):
        return OverloadedError(f"{model!r} is too busy: {error}", error.retry_after_s)
    return NoEligibleNodeError(f"no node of {model!r} may take this request: {error}")


def write_placement(out: router_pb2.PlaceResponse, placement: PlacementResult) -> None:
    retention = placement.retention
    write_offer(out.target, placement.chosen, retention)
    if placement.decode:
        write_offer(out.decode, placement.decode, retention)
    for offer in placement.fallbacks:
        write_offer(out.fallbacks.add(), offer, retention)
    if placement.prestage:
        write_node(out.prestage.target, placement.prestage.node, retention)
        out.prestage.tokens = placement.prestage.tokens
    if placement.degraded:
        out.degraded = True
    if placement.waited_s:
        out.waited_ms = round(placement.waited_s * 1000)
    if placement.miss:
        write_miss(out.miss, placement.miss)
    if placement.comparison:
        out.comparison.CopyFrom(router_pb2.Comparison(**placement.comparison._asdict()))


def write_miss(out: router_pb2.Miss, miss: Miss) -> None:
    out.cause, out.tokens, out.changed_at = miss


def write_offer(out: router_pb2.Target, offer: Offer, retention: int | None = None) -> None:
    write_node(out, offer.node, retention)
    out.cached_tokens = offer.cached_tokens
    if offer.cost:
        out.cost.CopyFrom(router_pb2.Cost(**offer.cost._asdict()))


def write_node(out: router_pb2.Target, node: Node, retention: int | None = None) -> None:
    info = node.info
    out.MergeFromString(_target(node.id, info.endpoint, info.version, info.dp_rank, info.engine))
    if retention is not None and info.engine.eviction is Eviction.PRIORITY:
        out.retention = retention


@lru_cache(maxsize=4_096)
def _target(
    node: str, endpoint: str, version: str, dp_rank: int | None, engine: EngineInfo
) -> bytes:
    """A node's serialized Target. Merging it is much faster than setting each field."""
    return router_pb2.Target(
        node=node,
        endpoint=endpoint,
        version=version,
        dp_rank=dp_rank,
        engine_kind=engine.kind,
        served_names=engine.served_names,
        local_rank=engine.local_rank,
    ).SerializeToString()


def write_overlap(out: router_pb2.NodeOverlap, node: Node, match: Match) -> None:
    gpu, cpu, disk, external = match.reach(node.slot)
    out.node = node.id
    if node.info.dp_rank is not None:
        out.dp_rank = node.info.dp_rank
    if external:
        out.cached_tokens, out.gpu_tokens = external * GRAIN, gpu * GRAIN
    if external > gpu:
        out.cpu_tokens, out.disk_tokens = (cpu - gpu) * GRAIN, (disk - cpu) * GRAIN
        out.external_tokens = (external - disk) * GRAIN
