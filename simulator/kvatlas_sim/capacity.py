"""The highest arrival rate at which a policy holds a stated time to first token."""

from collections.abc import Callable
from math import inf, sqrt

from kvatlas_sim.replay import replay
from kvatlas_sim.setup import Setup
from kvatlas_sim.trace import Trace

_PRECISION = 1.01
_LIMIT = 2.0**12


def capacity(trace: Trace, setup: Setup, policy: str, p90_s: float, start: float = 1.0) -> float:
    """The capacity as a speedup of the trace. The search begins at `start`."""
    return highest_speedup(lambda x: replay(trace, setup, policy, x).ttft_p90_s <= p90_s, start)


def highest_speedup(holds: Callable[[float], bool], start: float = 1.0) -> float:
    """The highest speedup for which `holds` is true, within 1%. Latency must grow with load.

    0 if even a nearly idle fleet fails, and infinite if the trace is too short to overload it.
    """
    step = 1.1 if holds(start) else 1 / 1.1
    near = start
    while holds(near * step) == (step > 1):
        near, step = near * step, step**2
        if not 1 / _LIMIT < near / start < _LIMIT:
            return inf if step > 1 else 0.0
    low, high = sorted((near, near * step))
    while high > low * _PRECISION:
        middle = sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
