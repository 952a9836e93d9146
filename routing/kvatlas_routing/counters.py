"""Where the pipeline counts what happens."""

from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import ApiResponse, CacheLayer


class Counters:
    """These go nowhere. A router that has metrics overrides `count` and `observe`."""

    def count(self, name: str, pool: str, *labels: str, by: int = 1) -> None:
        pass

    def observe(self, name: str, pool: str, seconds: float) -> None:
        pass

    def count_response(self, request: ApiRequest, response: ApiResponse) -> None:
        """One that an engine gave."""
        pool, prompt, cached = request.pool, response.prompt_tokens or 0, response.reused_tokens
        if request.tenant:
            self.count("tenant_tokens", pool, request.tenant, "prompt", by=prompt)
            self.count("tenant_tokens", pool, request.tenant, "cached", by=cached)
            self.count("tenant_tokens", pool, request.tenant, "output", by=response.output_tokens)
        self.count("cache_lookups", pool, CacheLayer.PREFIX, "hit" if cached else "miss")
        self.count("prompt_tokens", pool, by=prompt)
        self.count("cached_tokens", pool, by=cached)
        self.count("degraded", pool, by=response.degraded)
