"""What can be chosen about a simulated engine."""

import re
from dataclasses import dataclass

from kvatlas import SetupError

_USUAL_RELEASES = {"vllm": "0.32.0", "sglang": "1.0.1"}


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    model: str = "sim"
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    api_key: str | None = None
    ranks: int = 1  # Data-parallel ranks, each with a cache and a publisher of its own.

    dialect: str = "vllm"  # Or "sglang". Its events and metrics stay vLLM's.
    # The release that it reports. Empty means the dialect's usual one, and None reports none.
    release: str | None = ""
    role: str = "both"  # Or "prefill" or "decode".
    # How long a prefill engine and a decode engine wait for each other.
    kv_transfer_timeout_s: float = 30.0
    render_routes: bool = False
    ignores_prompt_ids: bool = False  # Of a chat, as vLLM does from 0.36 without a flag.
    tokenizer: str | None = None  # A real tokenizer's folder or hub id, in place of the toy one.
    keep_alive_s: float = 0.0  # How often a stream gets a comment during its prefill.
    max_requests: int = 1_000_000  # At a time; any more get 429.

    block_size: int = 16
    blocks: int = 4096  # Per rank. As in vLLM, one of them is never used.
    max_model_len: int = 32_768

    # The first rank's ZeroMQ endpoints. Each further rank adds one to the ports.
    events: str | None = None
    replay: str | None = None
    buffer_steps: int = 10_000
    topic: str = ""

    prefill_s_per_token: float = 0.0
    decode_s_per_token: float = 0.0
    # The length at which a reply ends, unless the request sets `ignore_eos`.
    reply_tokens: int = 16

    def __post_init__(self) -> None:
        least = {"ranks": 1, "block_size": 1, "blocks": 2, "buffer_steps": 1, "reply_tokens": 1}
        for name, value in least.items():
            if getattr(self, name) < value:
                raise SetupError(f"{name} must be at least {value}")
        choices = {"dialect": ("vllm", "sglang"), "role": ("both", "prefill", "decode")}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise SetupError(f"{name} must be one of {', '.join(allowed)}")
        if not 0 < self.port < 65_536:
            raise SetupError(f"{self.port} is not a port")
        for endpoint in filter(None, [self.events, self.replay] if self.ranks > 1 else []):
            if not re.fullmatch(r"tcp://.+:\d+", endpoint):
                raise SetupError(f"several ranks need tcp://HOST:PORT endpoints, not {endpoint}")

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.model, *self.aliases

    @property
    def told_release(self) -> str | None:
        return _USUAL_RELEASES[self.dialect] if self.release == "" else self.release

    @property
    def longest_request(self) -> int:
        return min(self.max_model_len, (self.blocks - 1) * self.block_size)
