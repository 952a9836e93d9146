"""Ids of stored responses. A response lives on one engine, and its id says on which, and for whom.

Engines let a request choose its response's id. So any router can follow one, with no table.
"""

import hashlib
import hmac
import re

from kvatlas import NodeStatus
from kvatlas_routing.catalog import Catalog
from kvatlas_routing.errors import ApiError
from kvatlas_routing.salts import sign

_ID = re.compile(r"resp_([0-9a-f]{20})([0-9a-f]{12})([0-9a-f]{24})")


class ResponseIds:
    def __init__(self, secret: bytes, catalog: Catalog) -> None:
        self._secret = secret
        self._catalog = catalog

    def make(self, tenant: str, turn: str, node: str) -> str:
        mark = _mark(node)
        return f"resp_{turn}{mark}{self._seal(tenant, turn, mark)}"

    def holder(self, tenant: str, response_id: str) -> NodeStatus:
        """Another tenant's response is as unknown as one that never was."""
        if parts := _ID.fullmatch(response_id):
            turn, mark, seal = parts.groups()
            if hmac.compare_digest(seal, self._seal(tenant, turn, mark)):
                for pool in self._catalog.pools.values():
                    for node in pool.listed.values():
                        if _mark(node.node) == mark:
                            return node
        message = f"The response `{response_id[:200]}` was not found."
        raise ApiError(404, message, code="response_not_found")

    def _seal(self, tenant: str, turn: str, mark: str) -> str:
        return sign(self._secret, "response", tenant, turn, mark)[:24]


def _mark(node: str) -> str:
    return hashlib.sha256(node.encode()).hexdigest()[:12]
