import json
import tempfile

import msgspec
import pytest
import zmq

from tests.support.engines import SimulatedEngine, fetch, free_endpoint
from tests.support.processes import wait_until


@pytest.fixture
def sockets():
    context = zmq.Context()
    context.setsockopt(zmq.RCVTIMEO, 20_000)
    yield context.socket
    context.destroy(linger=0)


def replay(sockets, endpoint, start=0):
    """{sequence: [time, events, rank]}"""
    dealer = sockets(zmq.DEALER)
    dealer.connect(endpoint)
    dealer.send_multipart([b"", start.to_bytes(8)])
    replies = iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""])
    batches = {int.from_bytes(n): msgspec.msgpack.decode(payload) for _, _, n, payload in replies}
    dealer.close()
    return batches


@pytest.mark.parametrize("engine_binds", [True, False])
def test_it_binds_ipc_and_connects_to_a_plain_address(sockets, engine_binds):
    with tempfile.TemporaryDirectory() as folder:
        endpoint = f"ipc://{folder}/events" if engine_binds else free_endpoint()
        with SimulatedEngine(events=endpoint, topic="kv") as engine, sockets(zmq.SUB) as listener:
            listener.subscribe(b"")
            (listener.connect if engine_binds else listener.bind)(endpoint)
            # Batches are lost until the subscription arrives. Each repeat stores another copy.
            wait_until(lambda: engine.prefill(range(16)) or listener.poll(20))
            topic, sequence, payload = listener.recv_multipart()
            assert topic == b"kv"
            replayed = replay(sockets, engine.settings.replay)
            assert replayed[int.from_bytes(sequence)] == msgspec.msgpack.decode(payload)


def test_replay_starts_where_asked_or_at_the_oldest_batch_kept(sockets):
    with SimulatedEngine(buffer_steps=3) as engine:
        for token in range(5):
            engine.prefill([token] * 17)
        sent = [list(replay(sockets, engine.settings.replay, start)) for start in (0, 4, 9)]
        assert sent == [[2, 3, 4], [4], []]


def test_a_clear_is_withheld_until_the_next_request(sockets):
    with SimulatedEngine() as engine:
        engine.prefill(range(17))
        engine.post("/reset_prefix_cache")
        assert engine.last_sequence() == 0
        assert engine.prefill(range(17)) == 0
        _, events, _ = replay(sockets, engine.settings.replay)[1]
        assert [event["type"] for event in events] == ["AllBlocksCleared", "BlockStored"]


def test_each_rank_publishes_on_ports_of_its_own(sockets):
    with SimulatedEngine(ranks=2) as engine:
        engine.prefill(range(17), rank=1)
        sources = json.loads(fetch(f"{engine.url}/kv_event_sources")[1])
        assert replay(sockets, sources["0"]["replay_endpoint"]) == {}
        assert replay(sockets, sources["1"]["replay_endpoint"])[0][2] == 1
