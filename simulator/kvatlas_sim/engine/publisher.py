"""vLLM's ZeroMQ event publisher and its replay socket, for one rank."""

import asyncio
import itertools
import time
from collections import deque
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from kvatlas_sim.engine.blocks import Event
from kvatlas_sim.engine.settings import EngineSettings

HIGH_WATER_MARK = 100_000
END_OF_REPLAY = b"\xff" * 8


class EventPublisher:
    def __init__(self, settings: EngineSettings, rank: int) -> None:
        self._settings = settings
        self._rank = rank
        self._topic = settings.topic.encode()
        self._events = _for_rank(settings.events, rank)
        self._replay = _for_rank(settings.replay, rank)
        self._sequences = itertools.count()
        self._buffer: deque[tuple[int, bytes]] = deque(maxlen=settings.buffer_steps)
        self._context = zmq.asyncio.Context()
        self._socket = zmq.Socket(self._context, zmq.PUB)
        self._router = self._context.socket(zmq.ROUTER)
        self._replaying: asyncio.Task[None] | None = None

    @property
    def last_sequence(self) -> int | None:
        return self._buffer[-1][0] if self._buffer else None

    def open(self) -> None:
        if self._events is None:
            return
        self._socket.ipv6 = self._router.ipv6 = "[" in self._events
        self._socket.set_hwm(HIGH_WATER_MARK)
        if "*" in self._events or "::" in self._events or self._events.startswith("ipc://"):
            self._socket.bind(self._events)
        else:
            self._socket.connect(self._events)
        if self._replay is not None:
            self._router.bind(self._replay)
            self._replaying = asyncio.create_task(self._answer_replays())

    def close(self) -> None:
        if self._replaying is not None:
            self._replaying.cancel()
        self._socket.close(linger=0)
        self._router.close(linger=0)
        self._context.term()

    def describe(self) -> dict[str, Any]:
        """This rank's entry in /kv_event_sources."""
        return {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": self._events,
            "replay_endpoint": self._replay,
            "buffer_steps": self._settings.buffer_steps,
            "hwm": HIGH_WATER_MARK,
            "max_queue_size": HIGH_WATER_MARK,
            "topic": self._settings.topic,
        }

    def publish(self, events: list[Event]) -> None:
        if events and not self._socket.closed:
            sequence = next(self._sequences)
            payload = msgspec.msgpack.encode([time.time(), events, self._rank])
            self._socket.send_multipart([self._topic, sequence.to_bytes(8), payload])
            self._buffer.append((sequence, payload))

    async def _answer_replays(self) -> None:
        while True:
            frames = await self._router.recv_multipart()
            if len(frames) != 3:
                continue
            asker, start = frames[0], int.from_bytes(frames[2])
            for sequence, payload in [batch for batch in self._buffer if batch[0] >= start]:
                reply = [asker, b"", self._topic, sequence.to_bytes(8), payload]
                await self._router.send_multipart(reply)
            await self._router.send_multipart([asker, b"", b"", END_OF_REPLAY, b""])


def _for_rank(endpoint: str | None, rank: int) -> str | None:
    if endpoint is None or rank == 0:
        return endpoint
    host, port = endpoint.rsplit(":", 1)
    return f"{host}:{int(port) + rank}"
