"""Greedy streams on real engines that are killed with SIGKILL."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.engine.conftest import RealFleet
from tests.engine.engines import MODEL, Sglang, Vllm
from tests.gateway.rig import Caller, user
from tests.support.processes import free_address, run_kvatlas

pytestmark = pytest.mark.engine

TOKENS, STREAMS = 90, 5
TOPICS = ["a lighthouse", "the moon", "an old robot", "a river", "two bakers", "a lost key"]


def requests_of(chance, kinds):
    """Some have a stop string, whose text an engine holds back, or characters of several tokens."""
    for number in range(STREAMS):
        topic = chance.choice(TOPICS)
        text = f"Write a long story about {topic}. It begins: Once upon a time,"
        if number == 0:
            text = "猫と犬の物語。" * 3 + f" ({topic}) " + "猫と犬の物語。" * 3
        fields = {"model": MODEL, "temperature": 0, "max_tokens": TOKENS, "stream": True}
        fields |= {"stream_options": {"include_usage": True}, "extra_body": {"min_tokens": TOKENS}}
        fields |= {"stop": ["#### THE END"]} if number in (1, 2) else {}
        is_chat = chance.choice(kinds) == "chat"
        yield fields | ({"messages": user(text)} if is_chat else {"prompt": text})


def read(gateway, request, begun=lambda: None):
    api = gateway.openai.chat if "messages" in request else gateway.openai
    chunks = []
    for chunk in api.completions.create(**request):
        chunks.append(chunk)
        begun()
    *said, last = chunks
    choices = [chunk.choices[0] for chunk in said]
    text = "".join((c.delta.content if "messages" in request else c.text) or "" for c in choices)
    counts = last.usage.prompt_tokens, last.usage.completion_tokens, last.usage.total_tokens
    return text, choices[-1].finish_reason, counts, len({chunk.id for chunk in chunks})


class Pair:
    def __init__(self, processes, engines):
        self.fleet, self.gateway = RealFleet(processes, engines), Caller(free_address(), MODEL)
        self._server = ["--server", self.fleet.server.address]
        processes.kvatlas("gateway", *self._server, "--listen", self.gateway.address)
        self.gateway.wait_until_ready()

    def interrupt(self, requests, chance):
        """Start them on the first engine, some chunks apart, and kill it. Returns their futures."""
        victim, spare = self.fleet.engines
        chunks = [threading.Semaphore(0) for _ in requests]
        run_kvatlas("node", "drain", self.fleet.status_of(spare).node, *self._server)
        with ThreadPoolExecutor(len(requests)) as threads:
            replies = []
            for request, arrived in zip(requests, chunks, strict=True):
                replies.append(threads.submit(read, self.gateway, request, arrived.release))
                for _ in range(chance.randint(1, 8)):
                    assert arrived.acquire(timeout=120)
            run_kvatlas("node", "undrain", self.fleet.status_of(spare).node, *self._server)
            for _ in range(chance.randint(1, 15)):
                assert arrived.acquire(timeout=120)
            victim.process.kill_with_descendants()
        return replies

    def restart(self):
        self.fleet.engines[0].process.start()
        self.fleet.engines[0].wait()
        self.fleet.settle()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("engine", "kinds", "kills"), [(Vllm, ["chat", "text"], 4), (Sglang, ["text"], 2)]
)
def test_each_text_equals_the_uninterrupted_one(processes, engine, kinds, kills):
    chance = random.Random(1)
    with engine(processes) as first, engine(processes) as second:
        pair = Pair(processes, [first, second])
        for kill in range(kills):
            requests = list(requests_of(chance, kinds))
            with ThreadPoolExecutor(STREAMS) as threads:
                expected = list(threads.map(read, [pair.gateway] * STREAMS, requests))
            assert [reply.result() for reply in pair.interrupt(requests, chance)] == expected
            assert pair.gateway.metric("continuations_total") == (kill + 1) * STREAMS
            if kill + 1 < kills or engine is Sglang:
                pair.restart()
        if engine is Sglang:
            (chat,) = pair.interrupt([next(requests_of(chance, ["chat"]))], chance)
            with pytest.raises(openai.APIError, match=r"failed|ended early"):
                chat.result()
