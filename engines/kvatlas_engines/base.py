"""The engine contract: everything that the agent, the client and the routers ask about an engine.

The defaults describe an engine of which we know only that it speaks OpenAI's API. An adapter
overrides what its engine does better or differently. It does no I/O of its own: where it needs an
answer from the engine, it is handed an `EngineReader`.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from kvatlas_core.fleet.node import UNKNOWN_ENGINE
from kvatlas_engines.discovery import (
    Description,
    EngineError,
    EngineReader,
    Gauge,
    LiveSettings,
    Total,
)
from kvatlas_engines.rendering import Renderer
from kvatlas_engines.requests import Json, KvTransfer, PrefillNode, Release, RouteSupport


class EngineAdapter:
    kind = UNKNOWN_ENGINE  # in `NodeStatus.engine`, and for the agent's --engine-kind
    title = "an unknown engine"  # in messages
    owners: tuple[str, ...] = ()  # what its /v1/models says in `owned_by`

    # What the agent asks.

    events_flag = ""  # that makes it publish KV events, for an error message
    lists_all_loras = False  # in /v1/models, so that listing none means having none
    gauges: Mapping[bytes, Gauge] = MappingProxyType({})  # by their names in /metrics
    rank_label = b""  # of those gauges, naming the data-parallel rank
    # The names of its counters in /metrics. Of several, the first that it has counts.
    totals: Mapping[Total, tuple[bytes, ...]] = MappingProxyType({})
    # A chat for /tokenize, by whose tokens engines that render differently are told apart. An
    # engine that refuses it is never handed a prompt's ids. SGLang refuses the switch under a
    # built-in template, which adds stop strings that a request with ids would lose.
    rendering_probe: Mapping[str, object] = MappingProxyType(
        {
            "messages": [{"role": "user", "content": "Größe 12,345.6\n\n    def 世界(): pass"}],
            "add_generation_prompt": True,
        }
    )
    metrics_advice = ""  # for an engine without /metrics

    async def describe(self, engine: EngineReader, listed: Description) -> Description:
        """Add the engine's settings to what its /v1/models has `listed`."""
        return listed

    async def live_settings(self, engine: EngineReader) -> LiveSettings:
        """Those that can change while it runs. The agent asks every second."""
        return LiveSettings()

    async def why_halted(self, engine: EngineReader) -> str:
        """Such as "paused", if it is healthy but runs no requests. The agent asks every second."""
        return ""

    def is_asleep(self, metrics: bytes) -> bool:
        return False

    def gauge_value(self, gauge: Gauge, value: float, labels: Mapping[bytes, int]) -> float:
        """For a gauge that keeps its figure in its numeric labels."""
        return value

    async def flush(self, engine: EngineReader) -> None:
        """Empty its prefix cache. Raises EngineError unless the engine says that it did."""
        raise EngineError("kvatlas knows no route for that")

    # What the client and the routers ask.

    renderer = Renderer()
    routes: Mapping[str, RouteSupport] | None = None  # by path; None if we cannot tell
    events_show_salt_since: Release = ()
    rank_header = "X-data-parallel-rank"
    lora_field = ""  # of a request's body, if it can name an adapter apart from `model`
    # Fields that point at cached data directly, where no salt keeps tenants apart.
    transfer_fields: tuple[str, ...] = ()
    # Fields that split the cache in a way that its events do not show.
    hidden_key_fields: tuple[str, ...] = ()
    # Fields of its own bookkeeping, with which one tenant could disturb another's requests.
    internal_fields: tuple[str, ...] = ()
    # The starts of header names, in lower case, with which a caller could set a priority.
    steering_headers: tuple[str, ...] = ()
    unsplit_nodes_transfer_kv = True  # a node of the role "both" can be half of a pair
    decode_nodes_can_prefill = False  # so a request may skip the prefill node
    # Their streams show token ids on request, and they take a prompt as ids. So a reply can go on
    # from another engine's tokens.
    continued_routes: tuple[str, ...] = ()

    def model_with_lora(self, base_model: str, lora: str) -> str:
        """The `model` that selects a LoRA adapter."""
        return lora

    def nested_options(self, body: Json) -> Json:
        """Options inside other fields that have the force of top-level fields."""
        return {}

    def adapt_request(
        self, path: str, body: Json, headers: dict[str, str], lora: str | None
    ) -> None:
        """Change a request in place, for a route that ignores the usual fields or headers."""

    def takes_prompt_ids(self, path: str, body: Json) -> bool:
        """Whether it gives the same reply to this conversation when it is handed the tokens."""
        return False

    def with_prompt_ids(self, path: str, body: Json, ids: Sequence[int]) -> Json:
        """A request that runs these ids in place of its prompt.

        It is one that `takes_prompt_ids`, or is for one of `continued_routes`.
        """
        return body | {"prompt": ids}

    def priority_headers(self, path: str, priority: int) -> dict[str, str]:
        """For a route that drops the `priority` by which the engine evicts."""
        return {}

    def is_count_reliable(self, path: str, cached_tokens: int | None) -> bool:
        """Whether the count in a response may audit the index."""
        return True

    def kv_transfer(self, prefill: PrefillNode, one_sequence: bool) -> KvTransfer | None:
        """How one request's KV gets to a decode node. None has that node compute it itself."""
        return None
