"""An agent before an SGLang whose every answer is scripted."""

import json

import pytest

from tests.support.nodes import block_hashes, prompt
from tests.support.processes import wait_until
from tests.support.publisher import stored
from tests.support.scripted import ScriptedPool


@pytest.fixture
def pool(processes):
    return ScriptedPool(processes, processes.server().address)


@pytest.fixture
def keys(tmp_path):
    flags = []
    for name in ("api", "admin"):
        (tmp_path / name).write_text(f"the-{name}-key")
        flags += [f"--engine-{name}-key-file", tmp_path / name]
    return flags


def test_a_switch_of_roles_is_followed(pool):
    engine = pool.sglang(disaggregation_mode="decode", disaggregation_bootstrap_port=8998)
    engine.routes["/model_info"]["disaggregation_mode"] = "decode"
    pool.attach(node=engine)
    pool.wait("node", role="decode", bootstrap_port=None)
    engine.routes["/model_info"]["disaggregation_mode"] = "prefill"
    pool.wait("node", role="prefill", bootstrap_port=8998)


def test_a_flush_presents_the_admin_key(pool, keys):
    engine = pool.sglang()
    engine.keys = {"/flush_cache": "the-admin-key", "/server_info": "the-api-key"}
    pool.attach("--flush-on-change", *keys, node=engine)
    pool.wait("node", state="ready")
    engine.send(stored(block_hashes(prompt(1)), prompt(1)[:128]))
    pool.wait("node", blocks=8)
    polls = engine.asked.count("/model_info")  # after two more, the blocks are known to be v1's
    wait_until(lambda: engine.asked.count("/model_info") >= polls + 2)
    engine.routes["/model_info"]["weight_version"] = "v2"
    pool.wait("node", version="v2", state="ready", blocks=0)


def test_a_store_whose_settings_are_hidden_is_found_with_the_admin_key(pool, keys):
    hidden = {
        "hicache_storage_backend": "mooncake",
        "hicache_storage_backend_extra_config": "<redacted>",
    }
    engines = {name: pool.sglang(**hidden) for name in ("writer", "reader", "keyless")}
    for engine in engines.values():
        settings = json.dumps({"master_server_address": "10.0.0.9:50051"})
        engine.routes["/hicache/storage-backend"] = {
            "hicache_storage_backend_extra_config": settings
        }
        engine.keys = {"/hicache/storage-backend": "the-admin-key"}
    keyless = pool.attach(keyless=engines.pop("keyless"))
    pool.attach(*keys, **engines)
    for name, engine in engines.items():
        pool.wait(name, state="ready")
        engine.send(stored(block_hashes(prompt(2)), prompt(2)[:128]))
    blocks = block_hashes(prompt(1)), prompt(1)[:128]
    engines["writer"].send(stored(*blocks), stored(*blocks, medium="CPU_PINNED"))
    wait_until(lambda: pool.cached(prompt(1)) == {"writer": 128, "reader": 128, "keyless": 0})
    assert "--engine-admin-key-file" in keyless.log


def test_an_engine_that_aborts_on_a_priority_is_sent_none(pool):
    settings = {"radix_eviction_policy": "priority"}
    aborting = pool.sglang(abort_on_priority_when_disabled=True, **settings)
    agent = pool.attach(aborting=aborting, taking=pool.sglang(**settings))
    for name, gets_one in {"aborting": False, "taking": True}.items():
        pool.wait(name, state="ready")
        assert ("priority" in pool.client.place("m", prompt(1), nodes=[name]).fields) == gets_one
    assert "--abort-on-priority-when-disabled" in agent.log


def test_a_linked_store_outlasts_a_flush(pool):
    linked = {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "mori",
    }
    engine = pool.sglang(**linked)
    pool.attach("--flush-on-change", node=engine)
    pool.wait("node", state="ready")
    engine.routes["/model_info"]["weight_version"] = "v2"
    pool.wait("node", "linked mori store", state="stale")
