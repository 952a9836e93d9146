"""The pools that this server holds, by model."""

from collections.abc import Callable, Iterable

from kvatlas import KvatlasError, NotFoundError
from kvatlas.policy import DefaultPolicy, Policy
from kvatlas_core.admission.queue import MAX_QUEUED
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_server.convert import MAX_NAME
from kvatlas_server.pools.pool import ServedPool


class Pools(dict[str, ServedPool]):
    def __init__(
        self, policy: Callable[[], Policy] = DefaultPolicy, max_queued: int = MAX_QUEUED
    ) -> None:
        super().__init__()
        self._new_policy, self._max_queued = policy, max_queued
        self.joins = 0  # how often a node has joined any of them

    def open(self, model: str, view: View) -> ServedPool:
        if model not in self:
            self[model] = ServedPool(model, view, self._new_policy())
            self[model].queue.max_queued = self._max_queued
        return self[model]

    def close_if_empty(self, model: str, error: KvatlasError) -> None:
        """The requests that wait for it get `error`."""
        if (pool := self.get(model)) and not pool.replicas:
            self.pop(model).closed_with = error

    def require(self, model: str) -> ServedPool:
        if pool := self.get(model):
            return pool
        raise unknown_model(model, self)

    @property
    def index_bytes(self) -> int:
        return sum(pool.fleet.index.nbytes for pool in self.values())


def unknown_model(model: str, known: Iterable[str]) -> NotFoundError:
    listed = ", ".join(map(repr, sorted(known)[:10]))
    hint = f"known models: {listed}" if listed else "no agent has connected"
    return NotFoundError(f"no node serves model {model[:MAX_NAME]!r}; {hint}")
