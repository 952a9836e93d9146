"""A placed call: what to send to its node, and the reports that the response leads to."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from kvatlas import NodeStatus, Placement, Target
from kvatlas.text import Prompt
from kvatlas_gateway.routing import outbound, streams
from kvatlas_gateway.routing.answers import Answer, Timing
from kvatlas_gateway.routing.apis import CHAT, RESPONSES, TEXT, Work
from kvatlas_gateway.routing.calls import Call
from kvatlas_gateway.routing.engines import passed_back, refusal
from kvatlas_gateway.routing.errors import ApiError
from kvatlas_gateway.routing.events import StreamReader
from kvatlas_gateway.routing.handovers import Bootstrap, Nixl, only_prefilling
from kvatlas_gateway.routing.metrics import Metrics
from kvatlas_gateway.routing.outbound import Outbound
from kvatlas_gateway.routing.usage import Usage, read_usage

_BUSY = (429, 503)
# An error status that comes this soon is the engine turning the request away. A later one may have
# come of running it.
_AT_ONCE_S = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What holds for a call on whichever node it runs."""

    call: Call
    prompt: Prompt
    engine: str  # the kind that the prompt was read for
    timing: Timing
    headers: dict[str, str]
    keep: bool
    edits_stream: bool
    nodes: Mapping[str, NodeStatus]
    response_id_at: Callable[[str], str]  # a new one, for that node
    confirm: Callable[[Prompt, int | None], bool]
    record: Callable[[Answer], None] | None = None
    check_salt: Callable[[], None] | None = None


class Trip:
    """Use it in `with`: leaving makes the last report. One that never ended was cancelled.

    A door sends `request()`, and tells what comes back: `begin`, `feed` for each piece, and `end`.
    Or it tells `broke`. If `error` is then set, `fall_back` says whether to send again.
    """

    target: Placement | Target  # the node whose response is for the caller
    handover: Nixl | Bootstrap | None  # to it from `placement`, if that only prefills
    answer: Answer
    error: ApiError | None
    culprit: str | None  # the node that the error is to be blamed on
    _reader: StreamReader
    _generating: bool

    def __init__(self, plan: Plan, placement: Placement, metrics: Metrics) -> None:
        self.call, self.prompt, self.placement = plan.call, plan.prompt, placement
        self._plan = plan
        self._metrics = metrics
        self._reset()

    @property
    def started(self) -> bool:
        """Whether more than keep-alives has been passed on."""
        return self._reader.started

    @property
    def generating(self) -> bool:
        """Whether the first token has come."""
        return self._generating

    @property
    def may_run_again(self) -> bool:
        """After a node's failure: whether the request cannot have started there."""
        return bool(self.culprit and self.error and self.error.never_ran and not self.started)

    def request(self) -> Outbound:
        self._sent_at = time.monotonic()
        body = outbound.body_for(self.call, self.target)
        if self.handover:
            body |= self.handover.for_decode
        if self._hides_usage:
            body = outbound.asking_for_usage(body)
        if self.call.path == RESPONSES:
            body["request_id"] = self._plan.response_id_at(self.target.node)
        return outbound.outbound(self.call, self.target, self._plan.headers, body)

    def prefill_request(self) -> Outbound:
        """With a `handover`. The response goes to `prefilled`."""
        assert self.handover
        body = only_prefilling(self.call, outbound.body_for(self.call, self.placement))
        body |= self.handover.for_prefill
        return outbound.outbound(self.call, self.placement, self._plan.headers, body)

    def prefilled(self, status: int, headers: Mapping[str, str], content: bytes) -> None:
        node = self.placement.node
        if status != 200:
            self._refused(node, status, content, passed_back(headers))
            return
        self._counted = read_usage(content)
        self.answer.take_usage(self._counted._replace(output_tokens=None))
        self.placement.first_token()
        if self.handover:
            self.handover.prefilled(content)

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._status = status
        self.answer.engine_headers = passed_back(headers)

    def feed(self, received: bytes) -> bytes:
        """Returns the events to pass on now. A whole response is kept for `answer.body`."""
        if self._status != 200 or not self.call.streams:
            # No `first_token` here: the time taken includes decoding, and the server would learn
            # it as the node's prefill rate.
            self._received.append(received)
            return b""
        events = self._reader.feed(received)
        if self._reader.generating:
            self.first_token()
        if error := self._reader.error:
            error.never_ran = error.status in _BUSY  # SGLang tells a stream of a full queue so
            self.broke(error)
        return events

    def end(self) -> None:
        """The response is over. Of a stream, `answer.ending` is still to be passed on."""
        node, answer, reader = self.target.node, self.answer, self._reader
        content = b"".join(self._received)
        if self._status != 200:
            self._refused(node, self._status, content, answer.engine_headers)
        elif not self.call.streams:
            answer.body = content
            self._take_usage(read_usage(content))
        elif not (reader.started and reader.ending):
            self.broke(ApiError(502, f"The stream from {node} ended early."))
        else:
            answer.ending = reader.ending
            answer.body = streams.assemble(reader.chunks) if reader.chunks else b""
        self._succeeded = not self.error

    def broke(self, error: ApiError, node: str | None = None) -> None:
        """The exchange with `node`, by default the target, failed. The first failure counts."""
        if not self.error:
            self.error = error
            self.culprit = (node or self.target.node) if self._is_a_nodes_fault(error) else None

    def first_token(self) -> None:
        """For a door that does not see the response's bytes, as is `succeed`."""
        if not self._generating:
            self._generating = True
            self.placement.first_token()
            waited_s = time.monotonic() - self.call.arrived_at
            self._metrics.observe("first_token_seconds", self.call.pool, waited_s)

    def succeed(self) -> None:
        self._succeeded = True

    def fall_back(self) -> bool:
        """After an error: move to the next node, if one may try. The booking moves with it."""
        movable = self.may_run_again and self.culprit == self.placement.node
        if not (movable and self.placement.fall_back(busy=self._is_busy)):
            return False
        self._metrics.count("retries", self.call.pool)
        self._reset()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Callers hang up on a stream's last event, without waiting for its end.
        succeeded = self._succeeded or (self._reader.ending and not self.error)
        if self.culprit or self._reader.gave_up:
            self.placement.fail(self.culprit or self.target.node, busy=self._is_busy)
        elif succeeded and self.call.api.work is not Work.COUNTS:
            self.placement.finish(cached_tokens=self._count_for_the_audit())
            self._metrics.count_routed(self.call, self.answer)
            if self._plan.check_salt:
                self._plan.check_salt()
        else:
            self.placement.cancel()
        if self._plan.record and (succeeded or (self._generating and not self.error)):
            self._plan.record(self.answer)

    @property
    def _prefilling(self) -> Placement | Target:
        """The node that computes the prompt."""
        return self.placement if self.handover else self.target

    @property
    def _is_busy(self) -> bool:
        return bool(self.error and self.error.status in _BUSY)

    def _refused(self, node: str, status: int, content: bytes, headers: dict[str, str]) -> None:
        error = refusal(node, status, content, headers)
        at_once = time.monotonic() - self._sent_at < _AT_ONCE_S
        error.never_ran = at_once or status in (*_BUSY, 404)
        self.broke(error, node)

    def _reset(self) -> None:
        call, placement = self.call, self.placement
        self.target, self.handover = placement, None
        decode = placement.decode
        if decode and decode.node != placement.node and call.api.work is Work.GENERATES:
            status = self._plan.nodes.get(placement.node)
            self.target, self.handover = decode, Nixl()
            if placement.engine == "sglang":
                self.handover = Bootstrap(placement, status.bootstrap_port if status else None)
            elif not call.can_take_one_transfer:
                placement.skip_prefill()
                self.target, self.handover = placement, None
        self.error = self.culprit = None
        self.answer = Answer(
            node=self.target.node,
            version=placement.version,
            degraded=placement.degraded,
            prompt_tokens=len(self.prompt.tokens) if self.prompt.complete else None,
            expected_tokens=self._prefilling.cached_tokens if call.reads_prefix_cache else 0,
            timing=self._plan.timing,
        )
        self._hides_usage = self._plan.edits_stream and call.streams and not call.wants_usage
        self._reader = StreamReader(
            call.api.style, self._take_usage, hide_usage=self._hides_usage, keep=self._plan.keep
        )
        self._status, self._sent_at = 0, time.monotonic()
        self._received: list[bytes] = []
        self._counted = Usage()  # by the node that prefilled
        self._generating = self._succeeded = False

    def _take_usage(self, usage: Usage) -> None:
        if self.handover:  # to a decode node, all that it was handed counts as cached
            usage = usage._replace(cached_tokens=None)
        elif usage.prompt_tokens:
            self._counted = usage
        self.answer.take_usage(usage)

    def _count_for_the_audit(self) -> int | None:
        """The count audits the index, so it is given only if it is about the tokens we placed."""
        call, (ran, cached, _) = self.call, self._counted
        if not (call.is_one_sequence and self.placement.engine == self._plan.engine):
            return None
        if self._prefilling is not self.placement:
            return None
        if not self._plan.confirm(self.prompt, ran):
            if self.prompt.complete and ran:
                self._metrics.count("token_mismatches", call.pool)
            return None
        if call.path == RESPONSES and self.placement.engine == "sglang" and not cached:
            return None  # that route says 0 also when the engine reports no counts
        return cached if call.uses_the_indexed_cache else None

    def _is_a_nodes_fault(self, error: ApiError) -> bool:
        """Any other node would answer the same to a bad request, or on a route that it lacks."""
        if error.blameless or error.status == 501:
            return False
        lost_its_model = error.status == 404 and self.call.path in (CHAT, TEXT)
        return error.status >= 500 or error.status in (408, 429) or lost_its_model
