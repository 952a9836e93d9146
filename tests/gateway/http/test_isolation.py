"""Behind API keys, nothing of one tenant's reaches another, or anyone without a key."""

import json

import openai
import pytest

from kvatlas_sim.engine.blocks import Sequence
from tests.gateway.rig import SECRET, Gateway, new_text, user
from tests.support.engines import Fleet, fetch
from tests.support.processes import wait_until

RED, BLUE = "r" * 20, "b" * 20


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys").write_text(f"red {RED}\nblue {BLUE}\n")
    return path


def post(gateway, path, text, key=RED):
    body = {"model": "sim", "messages": user(text), "max_tokens": 2}
    return fetch(gateway.url + path, body, {"x-api-key": key})


def test_a_deleted_key_is_refused_though_another_line_has_a_typo(fleet, keys):
    with Gateway(fleet, api_keys_file=keys) as gateway:
        keys.write_text(f"red {RED}\n\ngreen too-short\n")
        wait_until(lambda: post(gateway, "/v1/messages", "hi", BLUE)[0] == 401)
        assert post(gateway, "/v1/messages", "hi", RED)[0] == 200
        assert gateway.metric("key_file_bad_line") == 3
        keys.write_text(f"red {RED}\n")
        wait_until(lambda: gateway.metric("key_file_bad_line") == 0)


def test_callers_cannot_read_the_tenants_metrics(fleet, keys):
    with Gateway(fleet, api_keys_file=keys) as gateway:
        gateway.chat("hi", key=RED)
        for headers in ({}, {"x-api-key": BLUE}):
            assert fetch(f"{gateway.url}/metrics", headers=headers)[0] == 404
        assert fetch(f"{gateway.url}/readyz")[0] == 200
        assert gateway.metric("tenant_requests_total", tenant="red") == 1


@pytest.mark.parametrize(
    ("dialect", "old", "new"), [("vllm", "0.26.0", "0.27.0"), ("sglang", "0.5.23", "1.0.1")]
)
def test_a_release_that_ignores_the_salt_on_a_route_gets_no_tenant_there(
    processes, keys, dialect, old, new
):
    with (
        Fleet(processes, 1, secret=SECRET, dialect=dialect, release=old) as fleet,
        Gateway(fleet, api_keys_file=keys) as gateway,
    ):
        status, text = post(gateway, "/v1/messages", "hi")
        assert (status, "no cache salt" in json.loads(text)["error"]["message"]) == (400, True)
        assert post(gateway, "/v1/chat/completions", "hi")[0] == 200
        fleet.add_engine(release=new)
        wait_until(lambda: post(gateway, "/v1/messages", "hi")[0] == 200)
        for _ in range(8):
            assert post(gateway, "/v1/messages", new_text())[0] == 200
        assert "/v1/messages" not in [seen.path for seen in fleet.engines[0].requests]


def test_an_engine_that_hides_its_release_is_found_out_by_its_events(processes, keys, monkeypatch):
    monkeypatch.setattr(
        "kvatlas_sim.engine.inference.Sequence",
        lambda tokens, _, adapter: Sequence(tokens, None, adapter),
    )
    with (
        Fleet(processes, 1, secret=SECRET, release=None) as fleet,
        Gateway(fleet, api_keys_file=keys) as gateway,
    ):
        wait_until(lambda: post(gateway, "/v1/chat/completions", new_text())[0] == 400)
        with pytest.raises(openai.BadRequestError, match="no cache salt"):
            gateway.chat(new_text(), key=BLUE)


def test_an_engine_is_found_out_also_by_prompts_that_it_has_cached(processes, keys):
    """Once under the salt, by a route that honours it, and once without."""

    async def drop_the_salt(seen, request):
        if seen.path == "/v1/messages":
            request._read_bytes = json.dumps(seen.body | {"cache_salt": None}).encode()

    text = new_text()
    with (
        Fleet(processes, 1, secret=SECRET, release=None) as fleet,
        Gateway(fleet, api_keys_file=keys) as gateway,
    ):
        fleet.engines[0].before = drop_the_salt
        assert post(fleet.engines[0], "/v1/chat/completions", text)[0] == 200
        assert post(gateway, "/v1/chat/completions", text, RED)[0] == 200
        fleet.settle()
        assert post(gateway, "/v1/messages", text, RED)[0] == 200
        wait_until(lambda: post(gateway, "/v1/messages", text, BLUE)[0] == 400)
        assert post(gateway, "/v1/chat/completions", text, BLUE)[0] == 200
