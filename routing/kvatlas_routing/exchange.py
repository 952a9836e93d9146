"""One placed request and its node: what to send, and what the response has shown so far."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple
from urllib.parse import urlsplit

from kvatlas import NodeStatus, Placement, Target
from kvatlas_core.fleet.request import PromptParts
from kvatlas_engines import adapter_for
from kvatlas_engines.requests import KvTransfer, PrefillNode
from kvatlas_routing.apis import Work
from kvatlas_routing.apis.cache_options import MarkedBlock
from kvatlas_routing.continuation.rules import is_continuable
from kvatlas_routing.continuation.transcript import Transcript
from kvatlas_routing.counters import Counters
from kvatlas_routing.engine_client import passed_back, refusal
from kvatlas_routing.errors import BUSY_STATUSES, ApiError
from kvatlas_routing.outbound import Outbound, asking_for_usage, only_prefilling, outbound
from kvatlas_routing.progress import Progress, Stage
from kvatlas_routing.rate_limits import allowance_headers
from kvatlas_routing.reply_edits import ReplyEdits
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import ApiResponse, ExpectedMiss, Timing
from kvatlas_routing.response_ids import ResponseIds
from kvatlas_routing.salts import SaltProbe
from kvatlas_routing.sse import DONE, Meaning, SseEvent, SseReader, error_of
from kvatlas_routing.tokenize.prompt import Prompt
from kvatlas_routing.usage import Usage, read_usage

# An error status that comes this soon is the engine turning the request away. A later one may have
# come of running it.
_AT_ONCE_S = 1.0
# A decode node prefills up to this many tokens itself. More would stall its other replies.
_DECODERS_OWN_TOKENS = 2_048


class Tokenized(NamedTuple):
    prompt: Prompt
    engine: str  # the kind of engine that it was tokenized for
    session: str | None
    seconds: float
    waited_s: float = 0.0  # before that, for the pool to have a node
    parts: PromptParts | None = None
    marks: Sequence[MarkedBlock] = ()
    # The nodes that may be handed the prompt's tokens, as they were when it was tokenized.
    takers_of_ids: Mapping[str, NodeStatus] = MappingProxyType({})


class Handling(NamedTuple):
    """What a router does with a request that has been placed."""

    sends_pairs: bool = True  # it can have a request prefilled and decoded on two nodes
    sees_stream: bool = True  # so it can report a stream's first token
    edits_stream: bool = True  # so we can ask for usage that the caller did not, and hide it
    keeps_chunks: bool = False  # it wants a stream's chunks afterwards, to store them


@dataclass(eq=False, kw_only=True)
class Exchange:
    """A router sends `outbound()`, and tells what comes back: `begin`, `feed` and `end`, or `fail`.

    One that sees no bytes tells `first_token` and `complete` instead.
    """

    request: ApiRequest
    tokenized: Tokenized
    placement: Placement
    handling: Handling
    timing: Timing
    nodes: Mapping[str, NodeStatus]
    response_ids: ResponseIds
    counters: Counters
    planned_tokens: int  # cached on the node that was chosen first
    salt_probe: SaltProbe | None = None
    transcript: Transcript | None = None  # while another node could continue the stream

    def __post_init__(self) -> None:
        """Begin an attempt on the placement's node."""
        request, placement, prompt = self.request, self.placement, self.tokenized.prompt
        self.transfer = self._plan_transfer()  # to `target`, if the placement's node only prefills
        # The node whose response is for the caller.
        self.target: Placement | Target = placement.decode or placement
        self.progress = Progress()
        self.error: ApiError | None = None
        self.culprit: str | None = None  # the node that the error is to be blamed on
        self.prefill_usage = Usage()  # by the node that computed the prompt
        is_diagnosed = prompt.complete and request.reads_prefix_cache and not placement.degraded
        self.response = ApiResponse(
            node=self.target.node,
            version=placement.version,
            degraded=placement.degraded,
            prompt_tokens=len(prompt.tokens) if prompt.complete else None,
            expected_tokens=placement.cached_tokens if request.reads_prefix_cache else 0,
            timing=self.timing,
            more_headers=allowance_headers(request.path, placement.allowance),
            plan=ExpectedMiss(placement.miss, self.planned_tokens) if is_diagnosed else None,
        )
        self._hides_usage = (
            self.handling.edits_stream and request.streams and not request.wants_usage
        )
        is_edited = request.cache.diagnostics or request.cache.warms
        self._edits = (
            ReplyEdits(request, self.response, placement.comparison) if is_edited else None
        )
        if not request.prompt_ids:
            is_exact = not prompt.media and is_continuable(request, self.target.engine)
            self.transcript = (
                Transcript(request) if is_exact and self.handling.edits_stream else None
            )
        self._reader = SseReader(request.api)
        self._status, self._sent_at, self._has_usage = 0, time.monotonic(), False
        self._whole: list[bytes] | None = []  # the body so far; None while it is a stream

    @property
    def stage(self) -> Stage:
        return self.progress.stage

    @property
    def is_busy(self) -> bool:
        """Whether the error says that the node's queue is full."""
        return bool(self.error and self.error.status in BUSY_STATUSES)

    def outbound(self) -> Outbound:
        self._sent_at = time.monotonic()
        body = self.request.salted_body | (self.transfer.decode_fields if self.transfer else {})
        if self._hides_usage:
            body = asking_for_usage(body)
        if self.transcript:
            body["return_token_ids"] = True
        if self.request.api.stores_responses:
            body["request_id"] = self.response_ids.make(
                self.request.tenant, self.request.turn, self.target.node
            )
        return outbound(self.request, self.target, body, self._ids_for(self.target))

    def prefill_outbound(self) -> Outbound:
        """With a `transfer`. The response goes to `prefilled`."""
        assert self.transfer
        body = only_prefilling(self.request) | self.transfer.prefill_fields
        return outbound(self.request, self.placement, body, self._ids_for(self.placement))

    def prefilled(self, status: int, headers: Mapping[str, str], content: bytes) -> None:
        assert self.transfer
        if status != 200:
            self._refused(self.placement.node, status, content, passed_back(headers))
            return
        self.prefill_usage = read_usage(content)
        self.response.take_usage(self.prefill_usage._replace(output_tokens=None))
        self.placement.first_token()
        self.transfer.prefilled(content)

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._status = status
        self._whole = None if status == 200 and self.request.streams else []
        self.response.engine_headers = passed_back(headers)

    def feed(self, received: bytes) -> bytes:
        """Returns the events to pass on now: all but the last, an error, and hidden usage."""
        if self._whole is not None:
            # No `first_token` here: the time taken includes decoding, and the server would learn
            # it as the node's prefill rate.
            self._whole.append(received)
            return b""
        may_skim = self.progress.stage is Stage.GENERATING and not self.handling.keeps_chunks
        if may_skim and not self.request.prompt_ids and self._reader.is_plain_content(received):
            self.response.content_events += received.count(b"\n\n")
            return self.transcript.skim(received) if self.transcript else received
        passed = []
        try:
            for event in self._reader.feed(received):
                if self.progress.is_over:
                    break
                event = self.transcript.edit(event) if self.transcript else event
                event = self._edits.event(event) if self._edits else event
                passed.append(event.text if self._passes(event) else b"")
        except ApiError as error:
            self.fail(error)
        return b"".join(passed)

    def end(self) -> None:
        """The response is over. Of a stream, `response.ending` is still to be passed on."""
        node, response = self.target.node, self.response
        if self._whole is None:
            self.fail(_ended_early(node))  # unless its last event has come
        elif self._status != 200:
            self._refused(node, self._status, b"".join(self._whole), response.engine_headers)
        else:
            response.body = b"".join(self._whole)
            self.complete(read_usage(response.body))
            if self._edits:
                response.body = self._edits.whole(response.body)

    def add_event(self, event: SseEvent) -> bytes:
        """Follow one that we made in place of a failed engine. Returns what to pass on."""
        if event.usage:
            self.response.take_usage(event.usage)
        if self.handling.keeps_chunks:
            self.response.chunks.append(event.data)
        return b"" if event.meaning is Meaning.USAGE and self._hides_usage else event.text

    def end_without_engine(self) -> bytes | None:
        """If the engine failed after the reply's last token, the events that it still owed."""
        if not (self.transcript and self.transcript.is_finished and self.transcript.prompt_ids):
            return None
        self.response.ending = DONE
        return b"" if self._has_usage else self.add_event(self.transcript.usage_event())

    def first_token(self) -> None:
        if not self.progress.advance(Stage.GENERATING):
            return
        self.placement.first_token()
        if not self.request.prompt_ids:
            waited_s = time.monotonic() - self.request.arrived_at
            self.response.first_token_s = waited_s
            self.counters.observe("first_token_seconds", self.request.pool, waited_s)

    def complete(self, usage: Usage | None = None) -> None:
        if self.progress.advance(Stage.COMPLETE) and usage:
            self._take_usage(usage)

    def fail(self, error: ApiError, node: str | None = None) -> None:
        """The exchange with `node`, by default the target, failed."""
        rejected = error.never_ran and self.progress.advance(Stage.REJECTED)
        if rejected or self.progress.advance(Stage.FAILED):
            self.error = error
            self.culprit = (node or self.target.node) if self._is_a_nodes_fault(error) else None

    def fall_back(self) -> bool:
        """Move to the next node, if this one has rejected the request. The booking moves too."""
        movable = self.stage is Stage.REJECTED and self.culprit == self.placement.node
        if not (movable and self.placement.fall_back(busy=self.is_busy)):
            return False
        self.counters.count("retries", self.request.pool)
        self.__post_init__()
        return True

    def _ids_for(self, target: Placement | Target) -> Sequence[int]:
        """The ids that it gets in place of tokenizing the request, if any."""
        if self.request.prompt_ids:
            return self.request.prompt_ids
        node, tokens = self.tokenized.takers_of_ids.get(target.node), self.tokenized.prompt.tokens
        if not node or node != self.nodes.get(target.node):
            return ()
        # Given ids, an engine may cut short a reply that it would otherwise refuse as too long.
        return (
            () if 0 < node.context_tokens < len(tokens) + (self.request.max_tokens or 1) else tokens
        )

    def _plan_transfer(self) -> KvTransfer | None:
        """Without one, a placement of a pair moves to its decode node, which then does it all."""
        placement, request, transfer = self.placement, self.request, None
        if not (decode := placement.decode):
            return None
        is_pair = decode.node != placement.node and decode.engine == placement.engine
        if is_pair and request.api.work is Work.GENERATES and not self._has_most_of_it(decode):
            adapter, status = adapter_for(placement.engine), self.nodes.get(placement.node)
            rank = placement.headers.get(adapter.rank_header)
            prefill = PrefillNode(
                host=urlsplit(placement.endpoint).hostname or "",
                bootstrap_port=status.bootstrap_port if status else None,
                rank=None if rank is None else int(rank),
            )
            transfer = adapter.kv_transfer(prefill, request.can_take_one_transfer)
        if not transfer:
            placement.skip_prefill()
        return transfer

    def _has_most_of_it(self, decode: Target) -> bool:
        """Whether a decode node can compute the rest sooner than it would be sent to it."""
        prompt = self.tokenized.prompt
        if not (prompt.complete and adapter_for(decode.engine).decode_nodes_can_prefill):
            return False
        lacking = len(prompt.tokens) - decode.cached_tokens
        return lacking < min(decode.cached_tokens, _DECODERS_OWN_TOKENS)

    def _passes(self, event: SseEvent) -> bool:
        """Follow one event, and say whether the caller gets it now."""
        self._has_usage = self._has_usage or event.meaning is Meaning.USAGE
        if event.usage:
            self._take_usage(event.usage)
        match event.meaning:
            case Meaning.ERROR:
                error = error_of(event)
                error.never_ran = error.status in BUSY_STATUSES  # a full queue, told in a stream
                self.fail(error)
            case Meaning.LAST | Meaning.LAST_OF_FAILURE if self.stage is Stage.PLACED:
                self.fail(_ended_early(self.target.node))
            case Meaning.LAST | Meaning.LAST_OF_FAILURE:
                self.response.ending = event.text
                self.progress.advance(
                    Stage.COMPLETE if event.meaning is Meaning.LAST else Stage.GAVE_UP
                )
            case Meaning.OPENING:
                self.progress.advance(Stage.STARTED)
            case Meaning.CONTENT | Meaning.USAGE:
                if self.handling.keeps_chunks:
                    self.response.chunks.append(event.data)
                if event.meaning is Meaning.USAGE and self._hides_usage:
                    return False
                self.response.content_events += 1
                self.first_token()
        return not self.progress.is_over

    def _refused(self, node: str, status: int, content: bytes, headers: dict[str, str]) -> None:
        error = refusal(node, status, content, headers)
        at_once = time.monotonic() - self._sent_at < _AT_ONCE_S
        error.never_ran = at_once or status in (*BUSY_STATUSES, 404)
        self.fail(error, node)

    def _take_usage(self, usage: Usage) -> None:
        if self.transfer:  # to a decode node, all that it was handed counts as cached
            usage = usage._replace(cached_tokens=None)
        elif usage.prompt_tokens:
            self.prefill_usage = usage
        self.response.take_usage(usage)

    def _is_a_nodes_fault(self, error: ApiError) -> bool:
        """Any other node would answer the same to a bad request, or on a route that it lacks."""
        if error.blameless or error.status == 501:
            return False
        lost_its_model = error.status == 404 and self.request.api.is_universal
        return error.status >= 500 or error.status in (408, 429) or lost_its_model


def _ended_early(node: str) -> ApiError:
    return ApiError(502, f"The stream from {node} ended early.")
