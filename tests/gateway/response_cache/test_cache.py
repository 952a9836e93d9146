import contextlib
import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from kvatlas_gateway.config import SemanticConfig
from kvatlas_proto.v1 import admin_pb2, admin_pb2_grpc
from tests.gateway.rig import Gateway, WordEmbeddings, new_text, seen_by, user
from tests.support.engines import Fleet
from tests.support.processes import wait_until

CHAT = "/v1/chat/completions"
ROUTED = ("miss", "prefix")
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"required": ["at"]}}}


@pytest.fixture(scope="module")
def embeddings():
    with WordEmbeddings() as service:
        yield service


def semantic(embeddings, **settings):
    defaults = {"url": embeddings.url, "model": "words", "threshold": 0.95, "check_share": 0}
    return SemanticConfig(**defaults | settings, entailment_url=embeddings.url)


@pytest.fixture(scope="module")
def exact(fleet):
    with Gateway(fleet, exact_cache=True) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def both(fleet, embeddings):
    with Gateway(fleet, exact_cache=True, semantic=semantic(embeddings, api_key="k")) as gateway:
        yield gateway


def test_both_caches_are_off_by_default(fleet, gateway):
    text = new_text()
    assert all(gateway.layer(text) in ROUTED for _ in range(2))
    assert len(seen_by(fleet, text)) == 2


@pytest.mark.parametrize("fields", [{}, {"tools": [WEATHER], "tool_choice": "required"}])
def test_a_stored_stream_is_replayed_whole_and_as_a_stream(fleet, gateway, exact, fields):
    def said(completion):
        message = completion.choices[0].message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        return message.content or "", calls, completion.choices[0].finish_reason

    def streamed():
        with exact.openai.chat.completions.stream(**request, model="sim") as stream:
            return stream.get_final_completion()

    text = new_text()
    request = {"messages": user(text), "temperature": 0} | fields
    first = streamed()
    headers, whole = exact.chat(**request)
    replayed = streamed()

    assert len(seen_by(fleet, text)) == 1
    assert said(first) == said(whole) == said(replayed) == said(gateway.chat(**request)[1])
    assert (headers["x-kvatlas-cache"], whole.object) == ("exact", "chat.completion")
    assert int(headers["x-kvatlas-cached-tokens"]) == whole.usage.prompt_tokens
    assert 0 < exact.metric("hit_ratio", layer="exact") < 1


def test_only_a_routed_answer_tells_how_long_routing_took(exact):
    text = new_text()
    routed, stored = (exact.chat(text, temperature=0)[0] for _ in range(2))
    assert re.fullmatch(r"tokenize;dur=\d+\.\d\d, place;dur=\d+\.\d\d", routed["server-timing"])
    assert (stored["x-kvatlas-cache"], stored.get("server-timing")) == ("exact", None)


def test_sampled_requests_are_cached_only_when_told(fleet, exact):
    text = new_text()
    assert all(exact.layer(text, temperature=1) in ROUTED for _ in range(2))
    with Gateway(fleet, exact_cache=True, cache_sampled=True) as told:
        assert [told.layer(text, temperature=1) for _ in range(2)][1] == "exact"


def test_cache_control_is_honoured(exact):
    def ask(directive):
        headers, reply = exact.chat(text, temperature=0, headers={"Cache-Control": directive})
        return headers["x-kvatlas-cache"] == "exact", reply.id

    text = new_text()
    assert not ask("no-store")[0]
    with pytest.raises(openai.APIStatusError) as raised:
        ask("only-if-cached")
    assert raised.value.status_code == 504
    _, stored = ask("")
    assert ask("only-if-cached") == ask("max-age=60") == (True, stored)
    hit, renewed = ask("No-Cache")
    assert not hit
    assert ask("") == (True, renewed)
    wait_until(lambda: not ask("max-age=1")[0])


def test_responses_expire_and_fit_the_budget(fleet):
    with Gateway(fleet, exact_cache=True, cache_ttl_s=1, cache_mib=0.004) as gateway:
        for text in [new_text() for _ in range(8)]:
            gateway.layer(text)
        assert 2000 < gateway.metric("cache_bytes") <= 0.004 * 2**20
        wait_until(lambda: gateway.layer(text) == "exact")
        wait_until(lambda: gateway.layer(text) in ROUTED)


def test_errors_are_not_stored(fleet, exact):
    text = new_text()
    for engine in fleet.engines:
        engine.failures[CHAT] = 500
    try:
        with pytest.raises(openai.InternalServerError):
            exact.layer(text)
    finally:
        for engine in fleet.engines:
            engine.failures.clear()
    assert exact.layer(text) in ROUTED


def test_twins_in_flight_share_one_answer_and_outlive_the_first_caller(fleet, exact):
    text, long = new_text(), {"max_tokens": 1000, "ignore_eos": True}
    body = {"model": "sim", "messages": user(text), "temperature": 0} | long
    with ThreadPoolExecutor(4) as pool:
        with contextlib.closing(http.client.HTTPConnection(exact.address)) as first:
            first.request("POST", CHAT, json.dumps(body))
            wait_until(lambda: seen_by(fleet, text))
            twins = [
                pool.submit(exact.chat, text, temperature=0, extra_body=long) for _ in range(4)
            ]
            wait_until(lambda: exact.metric("in_flight") == 5 or twins[0].done())
        replies = [twin.result()[1] for twin in twins]
    assert {(reply.id, reply.usage.completion_tokens) for reply in replies} == {
        (replies[0].id, 1000)
    }
    assert len(seen_by(fleet, text)) <= 2


def test_a_similar_question_hits_only_if_all_else_is_equal(both, embeddings):
    system = [{"role": "system", "content": new_text()}]
    _, first = both.chat(system + user("how tall is the tower"), temperature=0)
    similar = user("HOW tall is the tower?")
    headers, second = both.chat(system + similar, temperature=0)

    assert (headers["x-kvatlas-cache"], second.id) == ("semantic", first.id)
    assert float(headers["x-kvatlas-similarity"]) > 0.99
    assert embeddings.authorizations == {"/v1/embeddings": "Bearer k", "/v1/predict": None}
    assert both.layer(system + user("how old is the bridge")) in ROUTED
    assert both.layer([{"role": "system", "content": new_text()}, *similar]) in ROUTED
    assert both.layer(system + similar, max_tokens=3) in ROUTED
    assert both.layer(system + similar, model="poet") in ROUTED


def test_no_response_crosses_tenants(fleet, embeddings, tmp_path):
    (keys := tmp_path / "keys").write_text(f"red {'r' * 16}\nblue {'b' * 16}\ngreen {'g' * 16}\n")
    text = "whose answer is this"  # without digits, after which a capital would make a unit
    caches = {"exact_cache": True, "semantic": semantic(embeddings)}
    with Gateway(fleet, api_keys_file=keys, **caches) as gateway:
        asked = [("r", text), ("b", text), ("g", text.upper()), ("r", text), ("r", text.upper())]
        layers = [gateway.layer(question, key=letter * 16) for letter, question in asked]
    assert layers == ["miss", "miss", "miss", "exact", "semantic"]


def test_checked_hits_estimate_the_false_ones(fleet, embeddings):
    with Gateway(fleet, semantic=semantic(embeddings, check_share=1)) as gateway:
        gateway.layer("dog bites man")
        assert gateway.layer("dog  bites  man") == "semantic"  # the same tokens, so the same answer
        wait_until(lambda: gateway.metric("semantic_checks_total", result="true") == 1)
        assert gateway.layer("Dog bites man!") == "semantic"
        wait_until(lambda: gateway.metric("semantic_checks_total", result="false") == 1)
        assert gateway.metric("semantic_false_hit_ratio") == 0.5


def test_a_similar_question_must_be_confirmed_in_both_directions(fleet, embeddings):
    with Gateway(fleet, semantic=semantic(embeddings, threshold=0.6)) as gateway:
        gateway.layer("the dog bites the man")
        for near_miss in ("the man bites the dog", "the dog bites", "the old dog bites the man"):
            assert gateway.layer(near_miss) in ROUTED
        assert gateway.layer("The dog bites the man.") == "semantic"


def test_nothing_hits_without_an_entailment_model(fleet):
    with WordEmbeddings() as other, Gateway(fleet, semantic=semantic(other)) as gateway:
        other.label = "joy"
        assert all(gateway.layer(text) in ROUTED for text in ("hello there", "Hello there!"))
        assert gateway.metric("cache_lookups_total", layer="semantic", result="bypass") == 1


def test_requests_are_served_without_embeddings(fleet):
    with WordEmbeddings() as broken, Gateway(fleet, semantic=semantic(broken)) as gateway:
        broken.status = 500
        assert all(gateway.layer("hello there") in ROUTED for _ in range(2))
        assert gateway.metric("cache_lookups_total", layer="semantic", result="bypass") == 2


def test_responses_last_only_as_long_as_their_version(processes, embeddings):
    caches = {"exact_cache": True, "semantic": semantic(embeddings)}
    with (
        Fleet(processes, 2, agent_flags=["--model-version", "v1"]) as fleet,
        grpc.insecure_channel(fleet.server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        admin = admin_pb2_grpc.AdminStub(channel)
        old, new = (node.node for node in fleet.client.nodes("sim"))
        admin.MoveVersion(
            admin_pb2.MoveVersionRequest(model="sim", version="v2", nodes=[new], flushed=True)
        )
        admin.ServeVersions(admin_pb2.ServeVersionsRequest(model="sim", versions=["v1"]))
        wait_until(lambda: any(node.version == "v2" for node in fleet.client.nodes("sim")))
        with Gateway(fleet, **caches) as gateway:

            def source(text):
                headers, _ = gateway.chat(text, temperature=0)
                return headers["x-kvatlas-node"], headers["x-kvatlas-cache"]

            wait_until(lambda: source("a question") == (old, "exact"))
            admin.ServeVersions(admin_pb2.ServeVersionsRequest(model="sim", versions=["v2"]))
            wait_until(lambda: source("a question") == (new, "exact"))
            assert source("A question?") == (new, "semantic")

            admin.Invalidate(admin_pb2.InvalidateRequest(model="sim", version="v1"))
            wait_until(lambda: gateway.metric("cache_bytes") == 0)
            assert source("a question") == (new, "miss")
