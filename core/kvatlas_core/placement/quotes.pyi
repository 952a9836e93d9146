from kvatlas_core.fleet.load import NodeLoad

class Quotes:
    def forget_speeds(self) -> None:
        """Reset the fastest speed. Call it before calling `set` for every slot."""

    def set(self, slot: int, load: NodeLoad) -> None: ...
    def soonest_ms(self, mask: bytes, tokens: int, now: float, by_engine: bool) -> float:
        """About how long until a slot in `mask` could start this prompt, or 0 if one could soon.

        With `by_engine`, the engines' own queue metrics decide. That is for pools whose routers do
        not report first tokens.
        """

    def emptier_than(self, mask: bytes, share: float) -> bytes:
        """The slots whose running requests hold at most this share of their KV."""
