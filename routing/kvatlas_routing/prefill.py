"""A request of our own, which only has an engine compute a prefix or find it cached."""

from collections.abc import Sequence

import msgspec

from kvatlas import Target
from kvatlas_engines.requests import TEXT
from kvatlas_routing.engine_client import HTTP_FAILURES, EngineClient


async def prefill(
    engines: EngineClient, target: Target, pool: str, tokens: Sequence[int], salt: str | None
) -> bool:
    """False if it failed."""
    body = {"model": pool, "prompt": list(tokens), "max_tokens": 1}
    content = msgspec.json.encode(body | ({"cache_salt": salt} if salt else {}) | target.fields)
    try:
        async with engines.send(target.endpoint, TEXT, content, target.headers) as response:
            await response.read()
    except HTTP_FAILURES:
        return False
    return response.status == 200
