"""Responses by the meaning of their question. Only this module needs the `semantic` extra."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from usearch import index as usearch

from kvatlas_core.arc import Arc
from kvatlas_gateway.response_cache.rules import Freshness, Question, StoredResponse

_CANDIDATES = 8  # the nearest may have expired
_ALIKE_ANSWERS = 0.9
_ROUNDING = 1e-6  # so that equal vectors meet a threshold of 1


class _Scope:
    """The questions of requests that are equal in all else, with a row of `vectors` for each.

    They are searched exhaustively: most scopes are small, and each graph index has a fixed cost.
    """

    def __init__(self, dimensions: int) -> None:
        self.questions: list[Question] = []
        self._rows: dict[Question, int] = {}
        self._vectors: NDArray[np.float32] = np.empty((0, dimensions), np.float32)

    def add(self, question: Question, vector: Sequence[float]) -> None:
        row = self._rows[question] = len(self.questions)
        if row == len(self._vectors):
            self._resize(row + row // 2 + 1)
        self._vectors[row] = vector
        self.questions.append(question)

    def remove(self, question: Question) -> None:
        row, last = self._rows.pop(question), self.questions.pop()
        count = len(self.questions)
        if row < count:
            self.questions[row], self._rows[last] = last, row
            self._vectors[row] = self._vectors[count]
        if count < len(self._vectors) // 2:
            self._resize(count)

    def nearest(self, vector: Sequence[float]) -> list[tuple[Question, float]]:
        count = len(self.questions)
        rows, query = self._vectors[:count], np.array(vector, np.float32)
        found = usearch.search(rows, query, min(count, _CANDIDATES), "cos", exact=True, threads=1)
        pairs = zip(found.keys.tolist(), found.distances.tolist(), strict=True)
        return [(self.questions[row], 1 - distance) for row, distance in pairs]

    def _resize(self, rows: int) -> None:
        self._vectors = np.resize(self._vectors, (rows, self._vectors.shape[1]))


class SemanticCache:
    def __init__(self, capacity_bytes: int, threshold: float) -> None:
        self._threshold = threshold - _ROUNDING
        self._entries: Arc[Question, StoredResponse] = Arc(capacity_bytes)
        self._scopes: dict[bytes, _Scope] = {}
        self._dimensions = 0

    def size(self) -> int:
        return self._entries.weight

    def candidates(
        self, question: Question, vector: Sequence[float], freshness: Freshness
    ) -> dict[str, float]:
        """The nearest questions that have a response, with their cosine similarities."""
        scope = self._scopes.get(question.scope)
        if not scope or len(vector) != self._dimensions:
            return {}
        return {
            other.text: similarity
            for other, similarity in scope.nearest(vector)
            if similarity >= self._threshold and self._fresh(other, freshness)
        }

    def take(self, question: Question, freshness: Freshness) -> StoredResponse | None:
        """A candidate's response, if it is still there and fresh. That counts as a use."""
        return self._entries.get(question) if self._fresh(question, freshness) else None

    def put(self, question: Question, vector: Sequence[float], stored: StoredResponse) -> None:
        if len(vector) != self._dimensions:  # the endpoint now serves another model
            self._dimensions = len(vector)
            self._entries.clear()
            self._scopes.clear()
        if question not in self._entries:
            self._scopes.setdefault(question.scope, _Scope(len(vector))).add(question, vector)
        size = stored.size + len(question.text) + 4 * len(vector)
        for evicted, _ in self._entries.put(question, stored, size):
            self._unlist(evicted)

    def empty(self, pool: str) -> None:
        for question in [q for q, stored in self._entries.items() if stored.pool == pool]:
            self._entries.pop(question)
            self._unlist(question)

    def are_alike(self, vector: Sequence[float], other: Sequence[float]) -> bool:
        lengths = np.linalg.norm(vector) * np.linalg.norm(other)
        return len(vector) == len(other) and np.dot(vector, other) >= _ALIKE_ANSWERS * lengths

    def _fresh(self, question: Question, freshness: Freshness) -> bool:
        stored = self._entries.peek(question)
        return stored is not None and freshness.admits(stored)

    def _unlist(self, question: Question) -> None:
        scope = self._scopes[question.scope]
        scope.remove(question)
        if not scope.questions:
            del self._scopes[question.scope]
