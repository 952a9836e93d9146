"""Embeddings, scores and classes."""

from kvatlas_engines.requests import POOLING
from kvatlas_routing.apis.base import Api, Work

APIS = tuple(Api(path=path, work=Work.RUNS_ONCE) for path in POOLING)
