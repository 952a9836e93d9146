import base64
import contextlib
import json
import lzma

import pytest

from kvatlas import KvatlasError
from kvatlas_server.registry.forgetting import is_forgotten
from kvatlas_server.registry.format import decode
from tests.released.stores import (
    MODEL,
    REGISTRY_KEY,
    RETIRED_VERSIONS,
    STORES,
    TOKENS,
    Host,
    blocks,
    noted,
    operate,
    registry_of,
    understood,
    unpack,
)
from tests.support.cluster import Etcd
from tests.support.processes import wait_until
from tests.support.publisher import removed, stored


@pytest.fixture(params=sorted(STORES.iterdir()), ids=lambda folder: folder.name)
def saved(request):
    return request.param


def without_additions(found, before):
    """`found` with only the fields that `before` has, at every depth."""
    if not (isinstance(found, dict) and isinstance(before, dict)):
        return found
    return {key: without_additions(found[key], before[key]) for key in before if key in found}


def saved_server(processes, saved):
    folder = unpack(saved / "server.tar.xz", processes.folder / "server")
    return processes.server("--data-dir", folder)


def saved_host(processes, saved, server):
    folder = unpack(saved / "agent.tar.xz", processes.folder / "agent")
    return Host(processes, server, folder, resumed=True)


def assert_comes_to_answer(host, expected):
    with contextlib.suppress(AssertionError):  # the comparison below shows what differs
        wait_until(lambda: host.answers() == expected, retry_on=(KvatlasError, KeyError))
    assert host.answers() == expected


def test_an_agents_store_gives_the_same_answers_and_takes_further_events(processes, saved):
    host = saved_host(processes, saved, processes.server())
    before = noted(saved / "agent.json")
    before["hybrid"]["state"] = "ready"  # its drain is in the registry, and this one is new
    assert_comes_to_answer(host, before)

    host.engines["tiers"].send(removed([3]), blocks(4, 4))  # one of block 3's two copies stays
    host.engines["removed"].send(removed([3, 4]))
    host.engines["paged"].send(stored(range(41, 49), TOKENS[40:48], 40, block_size=1), rank=3)
    host.engines["scoped"].send(blocks(4, 4, 40, lora_name="banned", extra_keys=[["banned"]]))
    host.settle()
    overlaps = host.client.overlap(MODEL, TOKENS)
    assert [overlaps[node].gpu_tokens for node in ("tiers", "removed", "paged")] == [64, 32, 48]
    assert host.answers()["scoped"]["banned"] == {}


def test_a_lone_servers_registry_opens_whole_and_is_obeyed(processes, saved):
    server, before = saved_server(processes, saved), noted(saved / "server.json.xz")
    assert without_additions(registry_of(server), before) == before
    settings = before["pools"][MODEL]["settings"]
    assert without_additions(operate(server, "pool show"), settings) == settings

    # Only the agent that a move was meant for applies it, so this shows that it kept its identity.
    expected = noted(saved / "agent.json")
    expected["away"] |= {"version": "v3", "state": "ready", "plain": {}}
    expected["away"] |= {"blocks": 0, "cached_tokens": 0, "orphan_blocks": 0}
    assert_comes_to_answer(saved_host(processes, saved, server), expected)


def test_the_value_in_etcd_opens_whole_and_takes_a_change(processes, saved):
    etcd, before = Etcd(processes), noted(saved / "etcd.json.xz")
    value = base64.b64encode(lzma.decompress((saved / "etcd.bin.xz").read_bytes())).decode()
    etcd.fetch("/v3/kv/put", json.dumps({"key": REGISTRY_KEY, "value": value}).encode())
    member = processes.server("--etcd", etcd.url)
    assert without_additions(registry_of(member), before) == before

    operate(member, "version serve v2")
    before["revision"] = str(int(before["revision"]) + 1)
    before["pools"][MODEL]["serving_versions"] = ["v2"]
    assert without_additions(registry_of(member), before) == before


def test_versions_that_a_registry_of_format_2_has_forgotten_stay_invalidated():
    stored = lzma.decompress((STORES / "0.1.0-3fc5f3b" / "etcd.bin.xz").read_bytes())
    registry = decode(stored, "etcd")
    forgotten = set(RETIRED_VERSIONS) - set(registry.pools[MODEL].invalidated_versions)
    assert stored.startswith(b"kvatlas registry 2\n") and len(forgotten) > 50
    assert all(is_forgotten(registry.forgotten_versions, MODEL, v) for v in forgotten)
    assert not is_forgotten(registry.forgotten_versions, MODEL, "new")


@pytest.mark.parametrize(
    "recording", sorted(STORES.glob("*/recording.jsonl")), ids=lambda path: path.parent.name
)
def test_a_recording_is_read_as_the_same_traffic(recording):
    assert understood(recording) == noted(recording.with_suffix(".json"))
