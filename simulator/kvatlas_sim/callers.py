"""When each request arrives: at the trace's own time, or after its caller's last reply."""

from collections import deque
from functools import cache
from heapq import heapify, heappop, heappush
from itertools import count
from math import ceil, inf
from random import Random

from kvatlas_sim.scheduler import Run
from kvatlas_sim.trace import Job, Row, Trace, build_trace

LONGEST_THINK_S = 300.0  # think times are capped, since an absent caller makes room for another
_CONVERSATIONS_EACH = 3


class Callers:
    """Sends a trace's requests, at their own times or, with `clients`, in a closed loop.

    In a closed loop, each client takes one conversation through its turns, and then starts the
    next. A request without a conversation counts as a conversation of one turn, so a trace of those
    runs as a batch. `speedup` divides the arrival times, or the think times.
    """

    def __init__(self, trace: Trace, clients: int, speedup: float) -> None:
        self.all_busy_until = inf  # the first time that a client found no conversation left
        self._speedup, self._closed = speedup, bool(clients)
        self._numbers = count()
        self._due: list[tuple[float, int, Job]] = []  # a heap
        self._turns: dict[int, deque[Job]] = {}  # still to come, by conversation
        self._unstarted: deque[Job] = deque()
        for job in trace.jobs:
            if job.conversation in self._turns:
                self._turns[job.conversation].append(job)
                continue
            if job.conversation is not None:
                self._turns[job.conversation] = deque()
            self._unstarted.append(job)
        if not clients:
            self._due = [(job.time_s / speedup, next(self._numbers), job) for job in trace.jobs]
            heapify(self._due)
        for _ in range(min(clients, len(self._unstarted))):
            self._send(self._unstarted.popleft(), 0.0)

    @property
    def next_at(self) -> float:
        return self._due[0][0] if self._due else inf

    def take(self) -> Run:
        now, number, job = heappop(self._due)
        later = self._later_turns(job)
        return Run(number, job, now, last_turn=not later or later[-1] is job)

    def answered(self, job: Job, now: float) -> None:
        """Schedule the caller's next request, now that `job` has finished or been rejected."""
        if not self._closed:
            return
        if later := self._later_turns(job):
            turn = later.popleft()
            think_s = turn.time_s - job.time_s if turn.think_s is None else turn.think_s
            self._send(turn, now + min(think_s, LONGEST_THINK_S) / self._speedup)
        elif self._unstarted:
            self._send(self._unstarted.popleft(), now)
        else:
            self.all_busy_until = min(self.all_busy_until, now)

    def _later_turns(self, job: Job) -> deque[Job] | None:
        return None if job.conversation is None else self._turns[job.conversation]

    def _send(self, job: Job, at: float) -> None:
        heappush(self._due, (at, next(self._numbers), job))


def is_streamed(run: Run, streamed_share: float) -> bool:
    """Spreads that share evenly over the requests."""
    return int((run.number + 1) * streamed_share) > int(run.number * streamed_share)


def enough_for(trace: Trace, clients: int) -> Trace:
    """Repeats a trace's conversations, with other text, until every client gets several.

    With fewer, a run would show only its start and its end.
    """
    conversations = len({job.conversation for job in trace.jobs} - {None})
    if not conversations or conversations >= _CONVERSATIONS_EACH * clients:
        return trace
    span_s, last = trace.jobs[-1].time_s + 1, max(job.conversation or 0 for job in trace.jobs)
    rows = (
        Row(
            time_s=job.time_s + copy * span_s,
            keys=job.keys.translate(_other_bytes(copy)),
            tokens=job.tokens,
            output_tokens=job.output_tokens,
            conversation=None if job.conversation is None else job.conversation + copy * (last + 1),
            think_s=job.think_s,
            reply_keys=job.reply_keys.translate(_other_bytes(copy)),
        )
        for copy in range(ceil(_CONVERSATIONS_EACH * clients / conversations))
        for job in trace.jobs
    )
    return build_trace(trace.block_size, rows)


@cache
def _other_bytes(seed: int) -> bytes:
    return bytes(Random(seed).sample(range(256), 256))
