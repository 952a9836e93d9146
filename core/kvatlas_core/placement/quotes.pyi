from kvatlas_core.fleet.load import NodeLoad

class Quotes:
    def forget_speeds(self) -> None:
        """Reset the fastest speed. Call it before calling `set` for every slot."""

    def set(self, slot: int, load: NodeLoad) -> None: ...
    def soonest_ms(
        self, mask: bytes, tokens: int, now: float, lead_ms: float, by_engine: bool
    ) -> float:
        """About how long until a slot in `mask` is ready for a prompt, or 0 if one is.

        A slot is ready `lead_ms` before its prefill queue ends, if it has a free slot and room in
        its KV cache for `tokens` more.

        With `by_engine`, the engines' own queue metrics decide. That is for pools in which the
        end of most prefills is not seen.
        """

    def emptier_than(self, mask: bytes, share: float) -> bytes:
        """The slots whose running requests hold at most this share of their KV."""
