"""A scriptable stand-in for an engine's event and replay sockets, and the events to send."""

import threading
import time
from collections import deque

import msgspec
import zmq

from tests.support.processes import free_address

CLEARED = {"type": "AllBlocksCleared"}


def stored(hashes, tokens, parent=None, block_size=16, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": list(hashes),
        "parent_block_hash": parent,
        "token_ids": list(tokens),
        "block_size": block_size,
        "lora_id": None,
        "medium": "GPU",
    } | fields


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": "GPU"} | fields


def payload(*events, rank=None, moment=None):
    return msgspec.msgpack.encode([time.time() if moment is None else moment, events, rank])


class Publisher:
    """Binds both sockets on loopback. Give an agent `*publisher.flags`.

    Set `answers_replay` to False for a replay socket that stays silent, or add sequence numbers
    to `holes` to leave them out of its answers.
    """

    def __init__(self, replay=True, buffer=10_000):
        self.events = f"tcp://{free_address()}"
        self.replay = f"tcp://{free_address()}" if replay else None
        self.answers_replay = True
        self.holes = set()
        self._buffer = deque(maxlen=buffer)
        self._context = None
        self.start()

    @property
    def flags(self):
        return ["--events", self.events, *(["--replay", self.replay] if self.replay else [])]

    def start(self):
        """Begin as a new process would, at sequence 0 with nothing to replay."""
        self.sequence = -1  # of the last batch
        self._buffer.clear()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.linger, self._socket.sndhwm = 1000, 0
        self._socket.xpub_verbose = True
        self._socket.bind(self.events)
        self._stopping = threading.Event()
        self._thread = None
        if self.replay:
            router = self._context.socket(zmq.ROUTER)
            router.linger, router.sndhwm = 0, 0
            router.bind(self.replay)
            self._thread = threading.Thread(target=self._answer, args=[router], daemon=True)
            self._thread.start()

    def stop(self):
        if self._context:
            self._stopping.set()
            if self._thread:
                self._thread.join()
            self._socket.close()
            self._context.term()
            self._context = None

    def wait_for_subscriber(self, timeout=30):
        """Until one more agent has subscribed. Batches sent before that reach only the replay."""
        while self._socket.poll(timeout * 1000):
            if self._socket.recv().startswith(b"\1"):
                return
        raise AssertionError(f"nobody subscribed to {self.events}")

    def send(self, *events, rank=None, sequence=None, lost=False):
        """Publish one batch and return its number. A `lost` one reaches only the replay."""
        return self.send_payload(payload(*events, rank=rank), sequence, lost)

    def send_payload(self, batch, sequence=None, lost=False):
        self.sequence = self.sequence + 1 if sequence is None else sequence
        self._buffer.append((self.sequence, batch))
        if not lost:
            self.send_frames([b"", self.sequence.to_bytes(8, "big"), batch])
        return self.sequence

    def send_frames(self, frames):
        self._socket.send_multipart(frames)

    def _answer(self, router):
        with router:
            while not self._stopping.is_set():
                if not router.poll(20):
                    continue
                peer, _, start = router.recv_multipart()
                if not self.answers_replay:
                    continue
                for sequence, batch in self._buffer.copy():
                    if sequence >= int.from_bytes(start, "big") and sequence not in self.holes:
                        router.send_multipart([peer, b"", b"", sequence.to_bytes(8, "big"), batch])
                router.send_multipart([peer, b"", b"", b"\xff" * 8, b""])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
