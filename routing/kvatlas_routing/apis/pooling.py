"""Embeddings, scores and classes."""

from kvatlas_routing.apis.base import Api, Work

_PATHS = (
    *("/v1/embeddings", "/v1/score", "/v1/rerank", "/v1/classify", "/v2/rerank"),
    *("/score", "/rerank", "/classify", "/pooling"),
)

APIS = tuple(Api(path=path, work=Work.RUNS_ONCE) for path in _PATHS)
