"""One cache at work: prompts are prefilled one at a time, and then decode side by side."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from kvatlas_sim.engine.blocks import BlockPool, Sequence
from kvatlas_sim.engine.publisher import EventPublisher
from kvatlas_sim.engine.settings import EngineSettings


@dataclass
class Counts:
    running: int = 0
    waiting: int = 0
    aborted: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class Rank:
    def __init__(self, settings: EngineSettings, number: int) -> None:
        self._settings = settings
        self.pool = BlockPool(settings.blocks, settings.block_size)
        self.publisher = EventPublisher(settings, number)
        self.counts = Counts()
        self._prefilling = asyncio.Lock()
        self._released = asyncio.Event()

    async def generate(
        self, sequence: Sequence, reply: list[int], transferred: bool = False
    ) -> AsyncGenerator[int]:
        """Yield the prompt's cached tokens each time that a token of `reply` is due.

        A prompt that another engine `transferred` over takes no time, and counts as cached.
        """
        generated = 0
        try:
            cached = await self._prefill(sequence, len(reply), transferred)
            loop = asyncio.get_running_loop()
            started = loop.time()
            for token in reply:
                generated += 1
                self.counts.generated_tokens += 1
                yield cached
                if generated == len(reply):
                    break  # The last token is never fed back, so it fills no block.
                due = started + generated * self._settings.decode_s_per_token
                await asyncio.sleep(due - loop.time())
                sequence.tokens.append(token)
                self.pool.store(sequence)
                self._publish()
        finally:
            self.counts.aborted += generated < len(reply)
            if sequence.blocks:
                self.counts.running -= 1
                self.pool.release(sequence)
                self._released.set()
                self._publish()

    async def _prefill(self, sequence: Sequence, output_tokens: int, transferred: bool) -> int:
        self.counts.waiting += 1
        cached = None
        try:
            async with self._prefilling:
                while (cached := self.pool.admit(sequence, output_tokens)) is None:
                    self._released.clear()
                    await self._released.wait()
                cached = len(sequence.tokens) if transferred else cached
                self.counts.waiting -= 1
                self.counts.running += 1
                self.counts.prompt_tokens += len(sequence.tokens)
                self.counts.cached_tokens += cached
                computed = len(sequence.tokens) - cached
                await asyncio.sleep(computed * self._settings.prefill_s_per_token)
                self.pool.store(sequence)
                self._publish()
                return cached
        finally:
            self.counts.waiting -= cached is None

    def _publish(self) -> None:
        # Only a request's steps publish. So an idle engine withholds a clear, as vLLM does.
        self.publisher.publish(self.pool.take_events())
