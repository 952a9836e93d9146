"""Threads for costly work on requests, shared so that no tenant can hold up another.

Each kind of work has its own lane, so a quick job never waits behind a slow one. In a lane, each
tenant runs one job at a time. A long job also takes Python's interpreter lock from the event
loop, so while other callers are active, its tenant must rest afterwards. Some steps, such as
parsing a body, cannot hand that lock back at all. After one, the tenant's jobs in all lanes pause,
so that another caller's request waits for one such step and not for several in a row.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_THREADS = 4
_QUICK_S = 0.02  # of CPU, after which a prompt starts again in the lane for slow ones
_SLOW_S = 1.0  # after which it is placed without tokens
_CHECK_EVERY_S = 0.0005
_FREE_S = 0.01  # the part of a job that needs no rest
_REST = 3  # times the remainder, which leaves a tenant a quarter of a core
_LONG_STEP_S = 0.015  # of CPU between two checkpoints
_PAUSE_S = 0.05
_ACTIVE_S = 1.0  # how long a caller counts as active after a request

_running = threading.local()


class StoppedError(BaseException):
    """The job was past its lane's limit, or its caller left. Templates cannot catch this."""


class _Job:
    def __init__(self, tenant: str, activity: "Activity", limit_s: float) -> None:
        self._tenant, self._activity, self._limit_s = tenant, activity, limit_s
        self.abandoned = False
        self.cpu_s = 0.0
        self._began = self._next_check = 0.0

    def run(self, work: Callable[[], T]) -> T:
        self._began, _running.job = time.thread_time(), self
        try:
            if pause_s := self._activity.pause_s(self._tenant):
                time.sleep(pause_s)
            self.check(0)
            return work()
        finally:
            self._end_step()
            _running.job = None

    def check(self, ahead_s: float) -> None:
        if ahead_s > self._limit_s:
            raise StoppedError
        if time.monotonic() >= self._next_check:
            self._end_step()
            if self.abandoned or self.cpu_s > self._limit_s:
                raise StoppedError
            if self._next_check:
                # Even a sleep of 0 hands the interpreter lock to the event loop, if that waits.
                time.sleep(self._activity.pause_s(self._tenant))
            self._next_check = time.monotonic() + _CHECK_EVERY_S

    def _end_step(self) -> None:
        before, self.cpu_s = self.cpu_s, time.thread_time() - self._began
        if self.cpu_s - before > _LONG_STEP_S:
            self._activity.note_long_step(self._tenant)


def checkpoint(ahead_s: float = 0) -> None:
    """Stop here if the job must. `ahead_s` is how long its next step, which cannot stop, takes.

    Outside a lane this does nothing.
    """
    if job := getattr(_running, "job", None):
        job.check(ahead_s)


class Activity:
    """Which tenants have sent requests lately."""

    def __init__(self) -> None:
        self._latest = self._latest_other = self._last_long_step = ("", -math.inf)

    def note(self, tenant: str) -> None:
        if tenant != self._latest[0]:
            self._latest_other = self._latest
        self._latest = tenant, time.monotonic()

    def has_others(self, tenant: str) -> bool:
        """Without API keys all callers are the tenant "", and any two of them may be strangers."""
        name, at = self._latest
        if tenant and name == tenant:
            _, at = self._latest_other
        return time.monotonic() - at < _ACTIVE_S

    def note_long_step(self, tenant: str) -> None:
        if self.has_others(tenant):
            self._last_long_step = tenant, time.monotonic()

    def pause_s(self, tenant: str) -> float:
        name, at = self._last_long_step
        return max(at + _PAUSE_S - time.monotonic(), 0) if name == tenant else 0


class Lane:
    """For one event loop. A job is stopped at its first `checkpoint` after `limit_s` of CPU."""

    def __init__(self, activity: Activity, limit_s: float = math.inf) -> None:
        self._activity = activity
        self._limit_s = limit_s
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="kvatlas-lane")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        """Cancelling this stops the job. The tenant's turn lasts until its thread is free."""
        loop, job = asyncio.get_running_loop(), _Job(tenant, self._activity, self._limit_s)
        turn = self._turns.setdefault(tenant, asyncio.Lock())
        await turn.acquire()

        def end_turn() -> None:
            if job.cpu_s > _FREE_S and self._activity.has_others(tenant):
                loop.call_later(_REST * (job.cpu_s - _FREE_S), turn.release)
            else:
                turn.release()

        def on_done(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed, so nobody waits
                loop.call_soon_threadsafe(end_turn)

        running = self._threads.submit(job.run, work)
        running.add_done_callback(on_done)
        try:
            return await asyncio.wrap_future(running)
        finally:
            job.abandoned = True


class _Sized(Protocol):
    @property
    def tenant(self) -> str: ...
    @property
    def large(self) -> bool: ...


class Lanes:
    """All the lanes of one event loop."""

    def __init__(self) -> None:
        self.activity = Activity()
        self.large_bodies = Lane(self.activity)
        self.quick_prompts = Lane(self.activity, _QUICK_S)
        self.slow_prompts = Lane(self.activity, _SLOW_S)

    async def work_on(self, request: _Sized, work: Callable[[], T]) -> T:
        """For work that takes longer with the size of the request's body."""
        return await self.large_bodies.run(request.tenant, work) if request.large else work()
