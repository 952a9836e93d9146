import json
import sys
import threading

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import SimulatedEngine, fetch
from tests.support.processes import accepts_connections, free_port, wait_until

# The official client deprecates plain completions, which vLLM still serves.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "Name three rivers in Europe, longest first."}]
WEATHER = {
    "type": "function",
    "function": {"name": "get-weather", "parameters": {"type": "object", "required": ["city"]}},
}


@pytest.fixture
def engine():
    with SimulatedEngine(adapters=("french",), block_size=4, blocks=64) as running:
        yield running


def official_client(engine):
    return openai.OpenAI(base_url=f"{engine.url}/v1", api_key="unused", max_retries=0)


def scrape(engine):
    families = text_string_to_metric_families(fetch(f"{engine.url}/metrics")[1])
    return {(s.name, s.labels.get("engine")): s for family in families for s in family.samples}


@pytest.mark.parametrize("tools", [{}, {"tools": [WEATHER], "tool_choice": "required"}])
def test_a_reply_sent_back_tokenizes_to_what_was_generated_and_hits(engine, tools):
    body = {"messages": QUESTION, "return_token_ids": True} | tools
    first = engine.post("/v1/chat/completions", body)
    (choice,) = first["choices"]
    so_far = first["prompt_token_ids"] + choice["token_ids"]

    body["messages"] = [*QUESTION, choice["message"], {"role": "user", "content": "Go on."}]
    assert engine.post("/tokenize", body)["tokens"][: len(so_far)] == so_far
    usage = engine.post("/v1/chat/completions", body)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == (len(so_far) - 1) // 4 * 4


def test_a_stream_says_what_the_whole_reply_says_and_ends_with_usage(engine):
    create = official_client(engine).chat.completions.create
    request = {"model": "sim", "messages": QUESTION, "temperature": 0}
    whole = create(**request)
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert last.choices == []
    assert last.usage.prompt_tokens_details.cached_tokens == 12


def test_a_required_tool_call_streams_in_pieces_that_add_up(engine):
    request = {"model": "sim", "messages": QUESTION, "tools": [WEATHER], "tool_choice": "required"}
    _, *chunks = official_client(engine).chat.completions.create(**request, stream=True)
    calls = [chunk.choices[0].delta.tool_calls[0].function for chunk in chunks]
    assert "".join(call.name or "" for call in calls) == "get-weather"
    assert list(json.loads("".join(call.arguments for call in calls))) == ["city"]
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_replies_differ_unless_the_temperature_is_zero(engine):
    create = official_client(engine).completions.create

    def replies(**sampling):
        return {create(model="sim", prompt=[5, 6], **sampling).choices[0].text for _ in range(3)}

    assert (len(replies(temperature=0)), len(replies())) == (1, 3)


def test_max_tokens_cuts_a_reply_short(engine):
    reply = engine.post("/v1/completions", {"prompt": "Once upon", "max_tokens": 3})
    assert reply["usage"]["completion_tokens"] == 3
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b'{"prompt": "\xff"}', 400),
        ({}, 400),
        ({"prompt": " "}, 400),
        ({"prompt": [-1]}, 400),
        ({"prompt": [1] * 252}, 400),
        ({"prompt": "a", "max_tokens": 0}, 400),
        ({"prompt": "a", "stream_options": {"include_usage": True}}, 400),
        ({"prompt": "a", "model": "other"}, 404),
    ],
)
def test_a_bad_request_gets_an_error_in_openai_shape(engine, body, status):
    answered, text = fetch(f"{engine.url}/v1/completions", body)
    assert answered == json.loads(text)["error"]["code"] == status


def test_adapters_are_listed_as_children_of_the_model(engine):
    cards = official_client(engine).models.list()
    assert {card.id: card.parent for card in cards} == {"sim": None, "french": "sim"}


def test_the_api_key_guards_only_the_openai_routes():
    with SimulatedEngine(api_key="sesame") as engine:
        assert fetch(f"{engine.url}/v1/models")[0] == 401
        assert fetch(f"{engine.url}/v1/models", None, {"Authorization": "Bearer sesame"})[0] == 200
        assert fetch(f"{engine.url}/kv_event_sources")[0] == 200


def test_the_rank_header_chooses_among_separate_caches():
    with SimulatedEngine(ranks=2) as engine:
        assert [engine.prefill(range(40), rank) for rank in (1, 0, 1)] == [0, 0, 32]
        assert scrape(engine)["vllm:prefix_cache_hits_total", "1"].value == 32
        header = {"X-data-parallel-rank": "2"}
        assert fetch(f"{engine.url}/v1/completions", {"prompt": "a"}, header)[0] == 400


def test_prompts_queue_behind_a_prefill_and_a_disconnect_aborts_them():
    with SimulatedEngine(prefill_s_per_token=60, blocks=11) as engine:
        create = official_client(engine).completions.create
        streams = [create(model="sim", prompt=[n] * 17, stream=True) for n in range(3)]
        wait_until(lambda: engine.in_flight == 3)
        load = scrape(engine)
        assert load["vllm:num_requests_running", "0"].value == 1
        assert load["vllm:num_requests_waiting", "0"].value == 2
        assert load["vllm:kv_cache_usage_perc", "0"].value == pytest.approx(0.2)
        assert load["vllm:cache_config_info", "0"].labels["num_gpu_blocks"] == "11"
        assert engine.post("/reset_prefix_cache") == {"success": False}

        for stream in streams:
            stream.close()
        wait_until(lambda: engine.aborts == 3)
        assert engine.in_flight == 0
        assert engine.post("/reset_prefix_cache") == {"success": True}


def test_requests_that_do_not_fit_together_take_turns():
    with SimulatedEngine(blocks=4, decode_s_per_token=0.002) as engine:
        callers = [
            threading.Thread(target=engine.prefill, args=([n] * 30,), kwargs={"max_tokens": 16})
            for n in range(3)
        ]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
        assert (engine.counts().generated_tokens, engine.aborts) == (48, 0)


def test_a_stopped_engine_cuts_its_streams_and_restarts_cold():
    with SimulatedEngine(decode_s_per_token=60) as engine:
        create = official_client(engine).completions.create
        stream = create(model="sim", prompt=list(range(40)), stream=True)
        next(stream)
        engine.stop()
        with pytest.raises(Exception, match=r"incomplete|[Cc]onnection"):
            next(stream)
        engine.start()
        assert [engine.prefill(range(40)) for _ in range(2)] == [0, 32]


def test_it_runs_as_a_process_and_names_a_port_in_use(processes):
    port = free_port()
    command = [sys.executable, "-m", "kvatlas_sim.engine", "--port", port, "--model", "llama"]
    first = processes.program(*command)
    wait_until(lambda: accepts_connections(f"127.0.0.1:{port}"))
    assert json.loads(fetch(f"http://127.0.0.1:{port}/v1/models")[1])["data"][0]["id"] == "llama"

    second = processes.program(*command)
    assert second.popen.wait(30) == 1
    assert second.log.startswith("Error: the simulated engine cannot listen")
    assert first.stop() == 0
