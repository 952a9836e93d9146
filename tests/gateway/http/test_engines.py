"""One gateway before a vLLM pool and an SGLang pool, both simulated."""

import json

import openai
import pytest

from tests.gateway.rig import Gateway, new_text, seen_by, user
from tests.support.engines import Fleet, fetch
from tests.support.processes import Processes, wait_until

TOOLS = [
    {"type": "function", "function": {"name": name, "description": new_text(), "parameters": {}}}
    for name in ("weather", "time")
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with (
        Processes(tmp_path_factory.mktemp("fleet")) as processes,
        Fleet(processes, 1, model="sg", dialect="sglang", adapters=("sql",), ranks=2) as started,
    ):
        started.add_engine(model="m", dialect="vllm", aliases=("m-latest",), adapters=("poet",))
        yield started


@pytest.fixture(scope="module")
def gateway(fleet):
    with Gateway(fleet) as started:
        wait_until(lambda: "poet" in [model.id for model in started.openai.models.list()])
        yield started


def predicted_and_counted(gateway, messages, **fields):
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    headers, stream = gateway.chat(messages, **usage | fields)
    counted = list(stream)[-1].usage
    assert int(headers["x-kvatlas-prompt-tokens"]) == counted.prompt_tokens
    return int(headers["x-kvatlas-cached-tokens"]), counted.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(
    ("one", "other", "base"), [("sql", "sg:sql", "sg"), ("poet", "m:poet", "m")]
)
def test_an_adapter_answers_under_either_spelling(fleet, gateway, one, other, base):
    text = new_text()
    assert predicted_and_counted(gateway, text, model=one) == (0, 0)
    fleet.settle()
    assert predicted_and_counted(gateway, text, model=other) == (96, 96)
    assert predicted_and_counted(gateway, text, model=base) == (0, 0)
    ran = {"sql": "sg:sql", "poet": "poet"}[one]
    assert [seen.body["model"] for seen in seen_by(fleet, text)] == [ran, ran, base]


def test_sglangs_own_field_names_an_adapter_too(fleet, gateway):
    text = new_text()
    gateway.chat(text, model="sql")
    fleet.settle()
    assert predicted_and_counted(gateway, text, extra_body={"lora_path": "sql"}) == (96, 96)
    with pytest.raises(openai.NotFoundError, match="sg:absent"):
        gateway.chat(text, extra_body={"lora_path": "absent"})


def test_sglangs_own_route_gets_its_adapter_and_rank_as_fields(fleet, gateway):
    body = {"model": "sql", "text": new_text(), "routed_dp_rank": 7}
    replies = []
    for _ in range(3):
        replies.append(json.loads(fetch(f"{gateway.url}/generate", body)[1]))
        fleet.settle()
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 96, 96]
    assert fleet.engines[0].requests[-1].body["lora_path"] == "sql"


@pytest.mark.parametrize("model", ["m", "sg"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_is_placed_as_the_engine_renders_it(fleet, gateway, model, field):
    thought = {"role": "assistant", "content": "yes", field: new_text()}
    messages = [*user(new_text(60)), thought, *user("and?")]
    gateway.chat(messages, model=model)
    fleet.settle()
    assert predicted_and_counted(gateway, messages, model=model) == (160, 160)


@pytest.mark.parametrize("model", ["m", "sg"])
@pytest.mark.parametrize("choice", ["none", "auto", {"function": {"name": "time"}}], ids=str)
def test_each_tool_choice_is_placed_as_the_engine_renders_it(fleet, gateway, model, choice):
    text = new_text()
    gateway.chat(text, model=model, tools=TOOLS)  # a true claim, which no other request may cost
    for tool_choice in (choice, choice, "auto"):
        fleet.settle()
        fields = {"model": model, "tools": TOOLS, "tool_choice": tool_choice}
        predicted, counted = predicted_and_counted(gateway, text, **fields)
        assert predicted == counted
    assert counted > 300


def test_an_alias_works_and_its_card_is_the_engines(fleet, gateway):
    text = new_text()
    gateway.chat(text, model="m")
    fleet.settle()
    assert predicted_and_counted(gateway, text, model="m-latest") == (96, 96)
    cards = {card.id: card.to_dict() for card in gateway.openai.models.list()}
    assert cards.keys() == {"m", "m-latest", "poet", "sg", "sql"}
    for theirs in json.loads(fetch(f"{fleet.engines[1].url}/v1/models")[1])["data"]:
        assert cards[theirs["id"]] == theirs | {"owned_by": "kvatlas", "max_model_len": 32_768}
    assert gateway.openai.models.retrieve("m-latest").max_model_len == 32_768
