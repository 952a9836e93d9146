import asyncio
import time

import openai
import pytest

from kvatlas_routing.silence import Silence
from tests.gateway.rig import Gateway, new_text
from tests.support.engines import Fleet


async def test_only_time_spent_waiting_for_the_engine_counts():
    reached = []

    async def relay():
        async with Silence(0.01) as silence:
            silence.since = None
            await asyncio.sleep(0.05)
            reached.append("the caller has read")
            silence.since = time.monotonic()
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        await relay()
    assert reached


def test_an_engine_that_falls_silent_is_given_up_before_and_after_its_headers(processes):
    with (
        Fleet(processes, 1, decode_s_per_token=30) as fleet,
        Gateway(fleet, engine_timeout_s=0.5) as gateway,
    ):
        with pytest.raises(openai.APIError, match="did not answer in time"):
            gateway.chat(new_text(), max_tokens=3)
        with pytest.raises(openai.APIError, match="did not answer in time"):
            list(gateway.chat(new_text(), max_tokens=3, stream=True)[1])
