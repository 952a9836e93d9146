"""What an application and an operator are told of a request's miss."""

import json
import re

import anthropic
import pytest

from tests.gateway.rig import SECRET, Gateway, user
from tests.support.engines import Fleet, fetch
from tests.support.misses import Dialogue, check_changes, check_losses, words
from tests.support.processes import run_kvatlas, wait_until

RED, BLUE = "r" * 20, "b" * 20


@pytest.fixture(scope="module")
def gateways(fleet, gateway):
    with Gateway(fleet) as other:
        yield gateway, other


def kvatlas(fleet, *arguments):
    return run_kvatlas(*arguments, "--server", fleet.server.address)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_a_changed_prompt_names_its_part_whichever_gateway_it_takes(fleet, gateways, api, stream):
    check_changes(Dialogue(fleet, gateways, api, stream))


def test_an_eviction_a_busy_holder_and_an_invalidation_each_get_their_cause(processes):
    with Fleet(processes, 2, secret=SECRET) as fleet, Gateway(fleet) as one, Gateway(fleet) as two:

        def evict():
            for engine in fleet.engines:
                engine.post("/reset_prefix_cache")

        check_losses(Dialogue(fleet, [one, two], "chat"), evict)


def test_a_conversation_is_followed_when_its_first_messages_change_or_go(fleet, gateways):
    dialogue = Dialogue(fleet, gateways, "chat")
    for _ in range(3):
        dialogue.add_turn(30)
    dialogue.send()
    dialogue.messages[0]["content"] = words(60)
    dialogue.add_turn()
    assert dialogue.send() == ("changed", "messages[1]")
    del dialogue.messages[:2]
    dialogue.add_turn()
    assert dialogue.send() == ("changed", "messages[1]")


def test_another_question_behind_the_same_examples_is_no_change(fleet, gateways):
    dialogue = Dialogue(fleet, gateways, "chat")
    dialogue.add_turn(100)
    dialogue.send()
    dialogue.messages[-1]["content"] = words(100)
    assert dialogue.send() == ("new", None)


def test_an_id_of_no_turn_or_of_another_model_is_said_to_be_that(fleet, gateway):
    def ask(earlier, model="sim"):
        return gateway.anthropic().messages.create(
            model=model, max_tokens=1, messages=user(words(60)), diagnostics=earlier
        )

    first = ask({"previous_message_id": None})
    for earlier, model, reason in (
        ("msg_theirs", "sim", "previous_message_not_found"),
        (first.id[:-8] + "0" * 8, "sim", "previous_message_not_found"),
        (first.id, "poet", "model_changed"),
    ):
        found = ask({"previous_message_id": earlier}, model).diagnostics
        assert found.cache_miss_reason.type == reason
    with pytest.raises(anthropic.BadRequestError, match="previous_message_id"):
        ask({"previous_message_id": 7})


def test_a_tenant_learns_nothing_of_another_and_status_ranks_what_changes_cost(fleet, tmp_path):
    (keys := tmp_path / "keys").write_text(f"red {RED}\nblue {BLUE}\n")
    manual, question = words(1_500), user(words(60))

    def ask(key, time, messages, earlier=None):
        raw = gateway.anthropic(key).messages.with_raw_response.create(
            model="sim",
            max_tokens=1,
            system=f"It is {time}. {manual}",
            messages=messages,
            diagnostics={"previous_message_id": earlier},
        )
        return raw.headers["x-kvatlas-miss"], raw.parse()

    with Gateway(fleet, api_keys_file=keys) as gateway:
        _, reds = ask(RED, "noon", question)
        miss, blues = ask(BLUE, "one", question, reds.id)
        assert (miss, blues.diagnostics.cache_miss_reason.type) == (
            "new",
            "previous_message_not_found",
        )
        # These share nothing but the text behind their timestamps.
        assert [ask(RED, hour, user(words(20)))[0] for hour in range(3)] == ["changed"] * 3
    shown = kvatlas(fleet, "status").stdout
    assert re.search(r"red: 75% of prompts change in `system`, [\d,]+ tokens an hour", shown)
    assert "blue:" not in shown
    listed = json.loads(kvatlas(fleet, "requests", "--tenant", "blue", "--json").stdout)
    assert [record["tenant"] for record in listed["requests"]] == ["blue"]


def test_every_response_has_an_id_and_every_request_a_line_without_text(fleet, tmp_path):
    log, text = tmp_path / "access.log", words(60)
    with Gateway(fleet, access_log=log) as gateway:
        headers, stream = gateway.chat(text, stream=True, headers={"X-Request-Id": "mine"})
        assert headers["x-request-id"] == "mine" and list(stream)
        assert len(gateway.chat(text, headers={"X-Request-Id": "x" * 200})[0]["x-request-id"]) == 32
        assert gateway.openai.models.with_raw_response.list().headers["x-request-id"]
        assert fetch(f"{gateway.url}/v1/completions", b"{", {"X-Request-Id": "bad"})[0] == 400
        wait_until(lambda: len(log.read_text().splitlines()) == 3)
    lines = {
        line["kvatlas.request.id"]: line for line in map(json.loads, log.read_text().splitlines())
    }
    mine = lines["mine"]
    assert (mine["kvatlas.miss"], mine["kvatlas.node"]) == ("new", headers["x-kvatlas-node"])
    assert mine["gen_ai.usage.input_tokens"] == int(headers["x-kvatlas-prompt-tokens"])
    assert 0 < mine["gen_ai.response.time_to_first_chunk"] <= mine["kvatlas.duration_s"]
    assert lines["bad"]["http.response.status_code"] == 400
    story = kvatlas(fleet, "requests", "mine").stdout
    assert ": served\n" in story and "the engine's queue and prefill" in story
    assert text[:8] not in log.read_text() + story
