import json

import pytest

from kvatlas_engines.requests import CHAT, TEXT
from kvatlas_gateway.response_cache.rules import exact_key, is_deterministic, question_of
from kvatlas_routing.errors import ApiError
from kvatlas_routing.request import ApiRequest
from tests.gateway.rig import user
from tests.routing.rig import read_body

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def chat(tenant="", **body):
    return ApiRequest(path=CHAT, body={"messages": user("hi")} | body, pool="m", tenant=tenant)


def text(**body):
    return ApiRequest(path=TEXT, body=body, pool="m")


def test_a_batch_is_not_one_sequence():
    assert text(prompt=[1, 2]).is_one_sequence
    assert text(prompt=["a"]).is_one_sequence
    assert not text(prompt=["a", "b"]).is_one_sequence


def test_prompt_logprobs_skip_the_prefix_cache():
    assert not chat(prompt_logprobs=0).reads_prefix_cache
    assert not text(echo=True, logprobs=0).reads_prefix_cache
    assert text(echo=True).reads_prefix_cache
    assert text(logprobs=1).reads_prefix_cache


def test_a_session_belongs_to_its_tenant():
    ids = [chat(t, prompt_cache_key="s").session_id() for t in ("a", "a", "b")]
    assert ids[0] == ids[1] != ids[2]
    assert chat().session_id() is None


def test_the_exact_key_ignores_spelling_and_delivery():
    turned = [{"content": "hi", "role": "user"}]
    other = chat(top_p=1.0, temperature=0.0, messages=turned, stream=True)
    assert exact_key(chat(temperature=0, top_p=1)) == exact_key(other)


def test_the_exact_key_covers_everything_else():
    schemas = [chat(response_format=dict.fromkeys(order)) for order in ("ab", "ba")]
    calls = [chat(), chat("t"), chat(model="lora"), chat(novel=1), chat(cache_salt="s"), *schemas]
    assert len(set(map(exact_key, calls))) == len(calls)


def test_greedy_and_seeded_requests_are_deterministic():
    calls = [chat(temperature=0), chat(seed=0), chat(), chat(temperature=0.1), chat(seed=-1)]
    assert list(map(is_deterministic, calls)) == [True, True, False, False, False]


@pytest.mark.parametrize(
    "call",
    [
        text(prompt="hi"),
        chat(tools=[1]),
        chat(return_token_ids=True),
        chat(return_prompt_text=True),
        chat(messages=[*user("hi"), {"role": "assistant", "content": "yes"}, *user("hi")]),
        chat(messages=user([{"type": "text", "text": "hi"}, IMAGE])),
        chat(messages=user("long " * 300)),
    ],
)
def test_only_a_single_short_text_turn_is_a_question(call):
    assert question_of(chat(messages=user([{"type": "text", "text": "hi"}]))).text == "hi"
    assert question_of(call) is None


def test_a_tenant_cannot_name_the_media_of_another():
    def sent(tenant):
        body = {"messages": user([{"type": "text", "text": "hi"}, IMAGE | {"uuid": "photo-1"}])}
        call = ApiRequest(path=CHAT, body=body, pool="m", tenant=tenant, salt=tenant)
        return call.salted_body["messages"][0]["content"][1]["uuid"]

    assert sent("") == "photo-1" != sent("red") == sent("red") != sent("blue")


def test_nor_can_it_beside_token_ids():
    def sent(tenant):
        body = {"token_ids": [1], "content_parts": [{"type": "image_url", "uuid": "photo-1"}]}
        call = ApiRequest(
            path="/inference/v1/generate", body=body, pool="m", tenant=tenant, salt=tenant
        )
        return call.salted_body["content_parts"][0]["uuid"]

    assert sent("") == "photo-1" != sent("red") == sent("red") != sent("blue")


@pytest.mark.parametrize(
    "fields",
    [
        {"rid": "resp_"},
        {"lora_id": "0a"},
        {"sampling_params": {"extra_args": {"kv_transfer_params": {"remote_block_ids": [1]}}}},
        {"vllm_xargs": {"ec_transfer_params": "x"}},
    ],
    ids=str,
)
def test_a_tenant_cannot_set_an_engines_own_bookkeeping(fields):
    content = json.dumps(fields).encode()
    assert read_body("/inference/v1/generate", content, "") == fields
    with pytest.raises(ApiError, match="not allowed behind API keys"):
        read_body("/inference/v1/generate", content, "red")


def test_a_tenant_cannot_point_an_engine_at_cached_blocks():
    content = b'{"model": "m", "kv_transfer_params": {"remote_block_ids": [1]}}'
    assert "kv_transfer_params" in read_body(TEXT, content, "")
    with pytest.raises(ApiError, match="kv_transfer_params"):
        read_body(TEXT, content, "red")
