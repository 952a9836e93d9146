"""A simulated engine's steps: first come first served, chunked prefill, and batched decode."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from math import ceil, inf

from kvatlas_core.fleet.load import EngineLoad
from kvatlas_core.index.planes import Tier
from kvatlas_core.keys import KEY_BYTES
from kvatlas_sim.cache import BlockCache
from kvatlas_sim.trace import Job

# Tier, keys stored, keys removed, and when.
Publish = Callable[[Tier, bytes, bytes, float], None]


@dataclass(frozen=True, slots=True)
class Hardware:
    """The defaults are roughly an 8B model on an H100."""

    cache_tokens: int = 480_000
    cpu_cache_tokens: int = 0
    eviction: str = "lru"
    prefill_tokens_per_s: float = 45_000.0
    reload_tokens_per_s: float = 150_000.0
    step_s: float = 0.007  # the fixed time of a step, for reading the weights
    # A step's time for reading the KV of the decoding requests, per token of their context.
    context_s_per_token: float = 4e-8
    chunk_tokens: int = 8_192
    max_running: int = 256
    doubling_tokens: float = 30_000.0  # a token this far into the context takes twice as long


@dataclass(slots=True, eq=False)
class Run:
    """A job on its way through an engine."""

    number: int
    job: Job
    arrived_s: float
    last_turn: bool = True  # of its conversation
    streamed: bool = True
    first_token_s: float = inf
    ended_s: float = inf
    cached_tokens: int = 0
    left_tokens: int = 0  # to prefill; 0 until it is admitted
    scratch_tokens: int = 0
    stored: bytes = b""
    evicted: bytes = b""  # the keys whose room it takes, and whose removal is yet to be announced
    retention: int = 0


class Scheduler:
    """Call `end_steps` and then `start_steps` whenever the time reaches `busy_until`.

    Steps that only decode are all alike until a request ends or arrives, so they run as one span.
    """

    def __init__(self, hardware: Hardware, speed: float, block_size: int, publish: Publish) -> None:
        self.busy_until = inf
        self._hardware, self._speed, self._block_size = hardware, speed, block_size
        self._publish = publish
        self._gpu = BlockCache(hardware.cache_tokens, block_size, hardware.eviction)
        self._cpu = BlockCache(hardware.cpu_cache_tokens, block_size, hardware.eviction)
        self._waiting: deque[Run] = deque()  # only the first can be admitted and partly prefilled
        self._prefilled: list[Run] = []  # requests whose prefill ends with the current step
        self._decoding: list[tuple[int, int, Run]] = []  # a heap, by the step at which each ends
        self._running = 0
        self._context_tokens = 0
        self._reserved_tokens = 0
        self._steps = 0  # done by `busy_until`
        self._step_s = 0.0

    def load(self) -> EngineLoad:
        """The engine's metrics.

        Space reserved for outputs is left out, as it reveals their lengths.
        """
        started = bool(self._waiting and self._waiting[0].left_tokens)
        capacity = self._gpu.capacity_tokens
        usage = (self._gpu.pinned_tokens - self._reserved_tokens) / capacity
        return EngineLoad(self._running, len(self._waiting) - started, usage, capacity)

    def submit(self, run: Run, now: float) -> None:
        self._waiting.append(run)
        if self.busy_until == inf:
            self.busy_until = now
        elif len(self._waiting) == 1 and self.busy_until - now > self._step_s > 0:
            spare_steps = ceil((self.busy_until - now) / self._step_s) - 1
            self._steps -= spare_steps
            self.busy_until = max(now, self.busy_until - spare_steps * self._step_s)

    def end_steps(self, now: float) -> tuple[list[Run], list[Run]]:
        """The runs that got their first token, and those that got their last."""
        started, self._prefilled = self._prefilled, []
        for run in started:
            last_step = self._steps + run.job.output_tokens - 1
            heappush(self._decoding, (last_step, run.number, run))
            self._context_tokens += run.job.tokens
            self._publish(Tier.GPU, run.stored, b"", now)
            if self._cpu.capacity_tokens:
                _, stored, removed = self._cpu.touch(run.job.path, run.retention)
                self._publish(Tier.CPU, stored, removed, now)
        finished = []
        while self._decoding and self._decoding[0][0] <= self._steps:
            run = heappop(self._decoding)[2]
            self._gpu.release(run.job.path, run.scratch_tokens)
            if run.job.with_reply:
                _, stored, removed = self._gpu.touch(run.job.with_reply, run.retention)
                self._publish(Tier.GPU, stored, removed, now)
            self._running -= 1
            self._context_tokens -= run.job.tokens
            self._reserved_tokens -= run.job.output_tokens
            finished.append(run)
        return started, finished

    def start_steps(self, now: float) -> None:
        hardware, waiting = self._hardware, self._waiting
        chunk, reloaded, work = 0, 0, 0.0
        while waiting and chunk < hardware.chunk_tokens:
            run = waiting[0]
            if not run.left_tokens:
                if not self._has_room(run):
                    break
                reloaded += self._admit(run)
            tokens = min(run.left_tokens, hardware.chunk_tokens - chunk)
            chunk += tokens
            position = run.job.tokens - run.left_tokens + tokens / 2
            work += tokens * (1 + position / hardware.doubling_tokens)
            run.left_tokens -= tokens
            self._announce_evictions(run, now)
            if not run.left_tokens:
                self._prefilled.append(waiting.popleft())
        if not chunk and not self._decoding:
            self.busy_until = inf
            return
        step_s = (
            hardware.step_s
            + self._context_tokens * hardware.context_s_per_token
            + work / hardware.prefill_tokens_per_s
        ) / self._speed + reloaded / hardware.reload_tokens_per_s
        steps = 1 if chunk else self._decoding[0][0] - self._steps
        self._step_s = 0.0 if chunk else step_s
        self._steps += steps
        self.busy_until = now + steps * step_s

    def _announce_evictions(self, run: Run, now: float) -> None:
        """An engine takes room chunk by chunk, so a router still sees what later chunks evict."""
        later = run.left_tokens // self._block_size * KEY_BYTES
        if (due := len(run.evicted) - later) > 0:
            self._publish(Tier.GPU, b"", run.evicted[:due], now)
            run.evicted = run.evicted[due:]

    def _has_room(self, run: Run) -> bool:
        """The output's room is reserved at admission, so nothing is ever preempted."""
        job = run.job
        whole_tokens = sum([segment.blocks for segment in job.path]) * self._block_size
        run.scratch_tokens = job.tokens - whole_tokens + job.output_tokens
        return self._running < self._hardware.max_running and self._gpu.fits(
            job.path, run.scratch_tokens
        )

    def _admit(self, run: Run) -> int:
        """Returns the tokens to reload from the CPU tier."""
        job, size = run.job, self._block_size
        gpu_blocks, run.stored, run.evicted = self._gpu.acquire(
            job.path, run.scratch_tokens, run.retention
        )
        reusable = max(job.tokens - 1, 0) // size
        run.cached_tokens = min(max(gpu_blocks, self._cpu.hit_blocks(job.path)), reusable) * size
        run.left_tokens = max(job.tokens - run.cached_tokens, 1)
        self._running += 1
        self._reserved_tokens += job.output_tokens
        return max(run.cached_tokens - gpu_blocks * size, 0)
