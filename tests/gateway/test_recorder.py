import base64
import json
import os
import threading

import pytest

from kvatlas import SetupError
from kvatlas.text import Prompt
from kvatlas_core.keys import chain_keys, pack_tokens, root_seed
from kvatlas_engines.requests import TEXT
from kvatlas_routing.recorder import Recorder
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import ApiResponse
from kvatlas_sim.cache import pooled_hit_rate
from kvatlas_sim.readers import Reading, read, read_trace
from kvatlas_sim.replay import OURS, replay
from kvatlas_sim.setup import Setup
from tests.gateway.rig import Gateway, new_text, user

TOKENS = [*range(1000, 1100)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def note(recorder, tokens=TOKENS, cached=None, output=0, pool="m", **fields):
    answer = ApiResponse(node="n", version="v", cached_tokens=cached, output_tokens=output)
    call = ApiRequest(path=TEXT, body={}, pool=pool, **fields)
    recorder.note(call, Prompt(tokens=tokens, complete=True), answer, [])


async def record(path, *requests, secret=b"secret", max_bytes=10**9):
    recorder = Recorder(path, max_bytes, secret)
    for fields in requests:
        note(recorder, **fields)
    await recorder.close()


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_gateways_recording_has_its_traffic_and_none_of_its_words(fleet, path, tmp_path):
    (keys := tmp_path / "keys").write_text("acme sk-acme-0123456789\n")
    text, headers = new_text(300), {"X-Kvatlas-Session": "alices-chat"}
    with Gateway(fleet, record=path, api_keys_file=keys) as gateway:
        _, first = gateway.chat(text, "sk-acme-0123456789", headers, max_tokens=3)
        turns = [*user(text), {"role": "assistant", "content": "so"}, *user(new_text(20))]
        _, stream = gateway.chat(turns, "sk-acme-0123456789", headers, max_tokens=5, stream=True)
        list(stream)
    assert not any(word in path.read_text() for word in ("acme", "alice", "word1", text[:8]))
    assert path.stat().st_mode & 0o077 == 0
    trace = read(path, reading := Reading())
    assert [(job.output_tokens, job.conversation) for job in trace.jobs] == [(3, 0), (5, 0)]
    assert trace.jobs[0].tokens == first.usage.prompt_tokens
    assert (reading.model, reading.nodes, reading.cache_tokens > 60_000) == ("sim", 2, True)
    assert pooled_hit_rate(trace, 10**9) == reading.hit_rate > 0.4


async def test_ids_depend_on_the_secret_the_salt_and_the_adapter_and_are_not_keys(path):
    await record(path, {}, {"salt": "tenant"}, {"lora": "poet"})
    await record(path, {})
    await record(path, {}, secret=b"other")
    plain, *others, again, foreign = [base64.b64decode(row["blocks"]) for row in rows(path)]
    assert plain == again and len({plain, *others, foreign}) == 4
    keys = chain_keys(pack_tokens(TOKENS), root_seed(secret=b"secret"))
    assert len(plain) == 6 * 4 and plain[:4] not in keys


async def test_recording_stops_at_its_bound_also_after_a_restart(path, caplog):
    for _ in range(2):
        await record(path, *[{}] * 50, max_bytes=1000)
    assert 800 < path.stat().st_size <= 1000 and rows(path)
    assert "--record-mib" in caplog.text


async def test_a_line_that_a_kill_cut_short_costs_only_itself(path):
    await record(path, {}, {})
    path.write_bytes(path.read_bytes()[:-20])
    await record(path, {})
    assert len(read(path, reading := Reading()).jobs) == 2
    assert "Left out line 2" in reading.notes[0]


async def test_a_disk_that_hangs_or_fails_costs_only_rows(path, monkeypatch, caplog):
    released, write = threading.Event(), os.write

    def hanging(file, content):
        if b"kvatlas_trace" in content and not released.is_set():
            released.wait()
            raise OSError(28, "No space left on device")
        return write(file, content)

    monkeypatch.setattr(os, "write", hanging)
    recorder, tokens = Recorder(path, 10**9, b"secret"), [1] * 500_000
    for _ in range(100):
        note(recorder, tokens)
    released.set()
    await recorder.close()
    assert 0 < len(rows(path)) < 10
    assert "requests are missing" in caplog.text


def test_a_file_that_is_no_recording_is_left_alone(path):
    path.write_text("my notes")
    with pytest.raises(SetupError, match="is not a recording"):
        Recorder(path, 1000, b"")
    with pytest.raises(SetupError, match="No such file"):
        Recorder(path.parent / "missing/trace", 1000, b"")
    assert path.read_text() == "my notes"


@pytest.mark.parametrize(("cached", "reused"), [(192, 192), (None, 192), (96, 96)])
async def test_a_reply_that_the_next_turn_repeats_is_cached_in_the_replay(path, cached, reused):
    await record(path, {"output": 100}, {"tokens": TOKENS + [7] * 150, "cached": cached})
    first, second = (trace := read_trace(path)).jobs
    assert first.conversation == second.conversation is not None
    assert replay(trace, Setup(nodes=1, clients=1), OURS).hit_rate == reused / 350


async def test_the_engines_block_size_shows_in_their_hits(path):
    await record(path, *({"tokens": [n] * 999, "cached": 128 * n} for n in range(6)))
    assert read_trace(path).block_size == 128


async def test_one_model_is_replayed_and_a_later_format_is_refused(path):
    await record(path, {"pool": "a"}, {"pool": "b"}, {"pool": "b"})
    assert len(read(path, reading := Reading()).jobs) == 2 and "--model" in reading.notes[0]
    assert len(read(path, Reading(model="a")).jobs) == 1
    path.write_text(path.read_text().replace('"kvatlas_trace":1', '"kvatlas_trace":2'))
    with pytest.raises(SetupError, match="line 1: it has format 2"):
        read_trace(path)
