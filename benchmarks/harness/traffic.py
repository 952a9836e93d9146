"""A router that places requests as fast as it can."""

import asyncio

from kvatlas import AsyncClient


async def route(address, model, prompts, in_flight, count, loras=(None,)):
    """Place `count` requests, and report the first token and the finish of each."""
    numbers = iter(range(count))

    async def one_at_a_time(client):
        for number in numbers:
            prompt, lora = prompts[number % len(prompts)], loras[number % len(loras)]
            async with client.place(model, prompt, lora=lora) as placement:
                assert not placement.degraded
                placement.first_token(placement.cached_tokens)

    async with AsyncClient(address, timeout_s=30) as client:
        await asyncio.gather(*(one_at_a_time(client) for _ in range(in_flight)))
