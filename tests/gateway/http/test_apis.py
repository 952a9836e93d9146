"""Messages, responses and the routes that generate nothing, with the official clients."""

import json

import anthropic
import openai
import pytest

from tests.gateway.rig import Gateway, bookings, failing, new_text, user
from tests.support.engines import fetch
from tests.support.processes import wait_until

RED, BLUE = "r" * 20, "b" * 20
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text(f"red {RED}\nblue {BLUE}\n")
    return path


@pytest.fixture(scope="module")
def gateway(fleet, keys):
    with Gateway(fleet, api_keys_file=keys) as started:
        yield started


def message(gateway, text, key=RED):
    return gateway.anthropic(key).messages.stream(model="sim", max_tokens=30, messages=user(text))


def responses(gateway, key=RED):
    return gateway.openai.with_options(api_key=key).responses


def test_messages_are_placed_by_prefix_under_the_tenants_salt(fleet, gateway):
    text, messages = new_text(), gateway.anthropic(RED).messages
    first = messages.with_raw_response.create(model="sim", max_tokens=30, messages=user(text))
    for key, cached in ((BLUE, 0), (RED, 96)):
        fleet.settle()
        with message(gateway, text, key) as stream:
            reply, headers = stream.get_final_message(), stream.response.headers
        assert (
            int(headers["x-kvatlas-cached-tokens"]) == reply.usage.cache_read_input_tokens == cached
        )
    assert headers["x-kvatlas-node"] == first.headers["x-kvatlas-node"]
    assert len(reply.content[0].text.split()) == 16
    count = messages.count_tokens(model="sim", messages=user(text)).input_tokens
    assert count == int(headers["x-kvatlas-prompt-tokens"]) == reply.usage.input_tokens + 96


def test_responses_are_placed_by_prefix_under_the_tenants_salt(fleet, gateway):
    request = {"model": "sim", "instructions": new_text(), "input": "hello"}
    responses(gateway).create(**request)
    for key, cached in ((BLUE, 0), (RED, 96)):
        fleet.settle()
        stream = responses(gateway, key).create(**request, stream=True)
        first, *_, last = stream
        assert (first.type, last.type) == ("response.created", "response.completed")
        assert last.response.usage.input_tokens_details.cached_tokens == cached
        assert int(stream.response.headers["x-kvatlas-cached-tokens"]) == cached


def test_a_stored_response_leads_any_gateway_to_its_node_for_its_tenant_only(fleet, keys, gateway):
    chosen = {"extra_body": {"request_id": "resp_mine"}}
    made = [responses(gateway).create(model="sim", input=new_text(), **chosen) for _ in range(8)]
    with Gateway(fleet, api_keys_file=keys) as other:
        for first in made:
            assert responses(other).retrieve(first.id).output_text == first.output_text
            then = responses(other).create(input="and?", previous_response_id=first.id)
            assert then.usage.input_tokens_details.cached_tokens >= 96
    forged = first.id[:-1] + ("0" if first.id[-1] != "0" else "1")
    for key, name in ((BLUE, first.id), (RED, forged), (RED, "resp_mine")):
        with pytest.raises(openai.NotFoundError):
            responses(gateway, key).retrieve(name)
        with pytest.raises(openai.NotFoundError):
            responses(gateway, key).cancel(name)
        with pytest.raises(openai.NotFoundError):
            responses(gateway, key).create(input="and?", previous_response_id=name)


def test_errors_of_messages_have_anthropics_shape(fleet, gateway):
    with pytest.raises(anthropic.AuthenticationError) as refused, message(gateway, "hi", "x" * 20):
        pass
    with (
        failing(fleet.engines, MESSAGES, 400),
        pytest.raises(anthropic.BadRequestError) as bad,
        message(gateway, "hi"),
    ):
        pass
    assert refused.value.body["error"]["type"] == "authentication_error"
    error = {"type": "invalid_request_error", "message": "Failing as told."}
    assert bad.value.body == {"type": "error", "error": error}


def test_embeddings_scores_and_tokens_pass_with_the_salt(fleet, gateway):
    def post(path, **body):
        status, text = fetch(gateway.url + path, body, {"x-api-key": RED})
        assert status == 200, text
        (seen,) = (s for e in fleet.engines for s in e.requests if body.items() <= s.body.items())
        assert seen.body["cache_salt"]
        return json.loads(text)

    text = new_text()
    client = gateway.openai.with_options(api_key=RED)
    assert len(client.embeddings.create(model="sim", input=["a", "b"]).data) == 2
    assert post("/v1/rerank", query=text, documents=["x", text])["results"][0]["index"] == 1
    assert post("/v1/score", text_1=text, text_2=text)["data"][0]["score"] == pytest.approx(1)
    assert post("/tokenize", prompt=text)["count"] == 101
    wait_until(lambda: bookings(fleet) == 0)


@pytest.mark.parametrize(
    "path",
    [
        "/reset_prefix_cache",
        "/update_weight_version",
        "/v1/load_lora_adapter",
        "/v1/chat/completions/render",
        "/v1/responses/..%2F..%2Freset_prefix_cache%3F/cancel",
    ],
)
def test_admin_routes_never_pass(fleet, gateway, path):
    before = [list(engine.requests) for engine in fleet.engines]
    assert fetch(gateway.url + path, {"model": "sim"}, {"x-api-key": RED})[0] == 404
    assert [list(engine.requests) for engine in fleet.engines] == before


def test_times_and_tenants_are_counted(fleet, keys):
    with Gateway(fleet, api_keys_file=keys) as gateway:
        text = new_text()
        gateway.chat(text, BLUE)
        fleet.settle()
        with message(gateway, text, BLUE) as stream:
            stream.until_done()
        wait_until(
            lambda: gateway.metric("tenant_requests_total", tenant="blue", status="200") == 2
        )
        kinds = ("prompt", "cached", "output")
        assert [gateway.metric("tenant_tokens_total", kind=k) for k in kinds] == [212, 96, 32]
        assert gateway.metric("tenant_requests_total", tenant="red") == 0
        assert gateway.metric("first_token_seconds_count") == 1
        assert gateway.metric("request_seconds_count") == 2
        assert 0 < gateway.metric("first_token_seconds_sum") < gateway.metric("request_seconds_sum")
