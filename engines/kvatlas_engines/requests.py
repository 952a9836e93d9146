"""What an adapter tells the routers about sending requests to an engine."""

from typing import Any, NamedTuple

Json = dict[str, Any]
Release = tuple[int, ...]

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
COUNT_TOKENS = "/v1/messages/count_tokens"
POOLING = (
    *("/v1/embeddings", "/v1/score", "/v1/rerank", "/v1/classify", "/v2/rerank"),
    *("/score", "/rerank", "/classify", "/pooling"),
)


class RouteSupport(NamedTuple):
    salt_since: Release | None = None  # the first release that honours `cache_salt` there, if any
    runs_loras: bool = True  # or else it runs the base model, and says nothing


class PrefillNode(NamedTuple):
    host: str
    bootstrap_port: int | None
    rank: int | None


class KvTransfer:
    """How one request's KV gets from its prefill node to its decode node."""

    concurrent = False  # both get the request at once, and not the decode node afterwards

    def __init__(self, prefill_fields: Json, decode_fields: Json) -> None:
        """These are added to the body that each node gets."""
        self.prefill_fields = prefill_fields
        self.decode_fields = decode_fields

    def prefilled(self, response: bytes) -> None:
        """The prefill node has answered."""
