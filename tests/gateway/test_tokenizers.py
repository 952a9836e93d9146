"""Who tokenizes a request, before simulated engines."""

import json
import logging
import shutil

import pytest

from kvatlas import SetupError
from kvatlas_routing.tokenize.sources import load_tokenizers
from tests.gateway.rig import Gateway, new_text, user
from tests.support.engines import Fleet, fetch
from tests.support.processes import Processes, wait_until
from tests.support.tokenizer_files import TEMPLATE, write_tokenizer


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    with (
        Processes(tmp_path_factory.mktemp("fleet")) as processes,
        Fleet(processes, 1, tokenizer=str(folder), render_routes=True) as started,
    ):
        yield started


def converse(fleet, gateway, turns):
    """How often the engine was asked for tokens. Each turn must be predicted exactly."""
    (engine,), messages = fleet.engines, user(new_text())
    engine.requests.clear()
    for turn in range(turns):
        fleet.settle()
        headers, stream = gateway.chat(
            messages, stream=True, stream_options={"include_usage": True}
        )
        cached = list(stream)[-1].usage.prompt_tokens_details.cached_tokens
        assert int(headers["x-kvatlas-cached-tokens"]) == cached >= 300 * turn
        messages += [{"role": "assistant", "content": "yes"}, *user(new_text())]
    return sum(seen.path == "/v1/chat/completions/render" for seen in engine.requests)


def test_with_a_tokenizer_the_engine_is_asked_once_for_each_shape(fleet):
    with Gateway(fleet, tokenizers=[f"sim={fleet.engines[0].settings.tokenizer}"]) as gateway:
        assert converse(fleet, gateway, 5) == 2


def test_the_wrong_tokenizer_costs_only_a_warning(fleet, tmp_path, caplog):
    wrong = write_tokenizer(tmp_path, "<s>" + TEMPLATE)
    with Gateway(fleet, tokenizers=[str(wrong)]) as gateway:
        assert converse(fleet, gateway, 4) == 4
    assert "the tokenizer and the engine differ" in caplog.text


def ids_of(seen):
    return seen.body.get("input_ids") or seen.body.get("kv_transfer_params", {}).get(
        "prompt_token_ids"
    )


def ids_sent(engine, gateway, **fields):
    """Whether the engine got a new chat's ids. If so, they must be the right ones."""
    messages = user(new_text())
    gateway.chat(messages, max_tokens=1, extra_body=fields)
    if ids := ids_of(engine.completions[-1]):
        _, reply = fetch(f"{engine.url}/tokenize", {"messages": messages})
        assert ids == json.loads(reply)["tokens"]
    return bool(ids)


def until_it_tokenizes(gateway, caplog):
    caplog.set_level(logging.INFO, "kvatlas")
    gateway.chat([{"role": "system", "content": "of another shape"}], max_tokens=1)
    wait_until(lambda: "tokenizing here" in caplog.text)


def test_the_tokenizer_that_the_engine_names_is_found_but_its_ids_are_not_sent(fleet, caplog):
    with Gateway(fleet) as gateway:
        until_it_tokenizes(gateway, caplog)
        assert converse(fleet, gateway, 5) == 2
        assert not any(ids_sent(*fleet.engines, gateway) for _ in range(3))


def test_own_ids_are_sent_once_the_engine_has_rendered_and_run_their_shape(fleet):
    tokenizers = [fleet.engines[0].settings.tokenizer]
    with Gateway(fleet, tokenizers=tokenizers, send_own_ids=True) as gateway:
        sent = [ids_sent(*fleet.engines, gateway) for _ in range(4)]
        assert sent == [False, True, True, True]
        assert gateway.metric("pretokenized_total") == 3


def test_the_ids_of_a_wrong_tokenizer_are_never_sent(fleet, tmp_path):
    wrong = write_tokenizer(tmp_path, "<s>" + TEMPLATE)
    with Gateway(fleet, tokenizers=[str(wrong)], send_own_ids=True) as gateway:
        assert [ids_sent(*fleet.engines, gateway) for _ in range(4)] == [False, True, True, True]


def test_a_tokenizer_that_is_not_at_hand_costs_no_warning(processes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "kvatlas")
    folder = write_tokenizer(tmp_path / "theirs")
    with Fleet(processes, 1, tokenizer=str(folder), render_routes=True) as fleet:
        shutil.rmtree(folder)
        with Gateway(fleet) as gateway:
            assert converse(fleet, gateway, 3) == 3
            wait_until(lambda: "is not on this host" in caplog.text)
    assert all(record.levelno < logging.WARNING for record in caplog.records)


@pytest.mark.parametrize(
    ("engine", "is_sent"),
    [({"render_routes": True}, True), ({"dialect": "sglang"}, True), ({}, False)],
    ids=["vllm with render routes", "sglang", "vllm"],
)
def test_only_ids_from_the_chat_routes_own_code_are_sent(processes, engine, is_sent):
    with Fleet(processes, 1, **engine) as fleet, Gateway(fleet) as gateway:
        assert [ids_sent(*fleet.engines, gateway) for _ in range(2)] == [False, is_sent]
        assert not any(ids_sent(*fleet.engines, gateway, continue_final_message=True) for _ in "12")


@pytest.mark.parametrize("change", ["release", "files in the same folder"])
def test_no_ids_are_sent_during_a_rollout(processes, tmp_path, change):
    folder = write_tokenizer(tmp_path / "model")
    with Fleet(processes, 1, render_routes=True, tokenizer=str(folder)) as fleet:
        shutil.rmtree(folder)
        write_tokenizer(folder, TEMPLATE if change == "release" else "<s>" + TEMPLATE)
        fleet.add_engine(release="0.31.0" if change == "release" else "")
        shutil.rmtree(folder)
        with Gateway(fleet) as gateway:
            for _ in range(8):
                gateway.chat(new_text(), max_tokens=1)
            assert gateway.metric("pretokenized_total") == 0
        ids = [ids_of(seen) for engine in fleet.engines for seen in engine.completions]
    assert ids == [None] * 8


def test_a_request_that_is_too_long_is_left_for_the_engine_to_refuse(fleet):
    tokenizers, (engine,) = [fleet.engines[0].settings.tokenizer], fleet.engines
    with Gateway(fleet, tokenizers=tokenizers, send_own_ids=True) as gateway:
        assert [ids_sent(engine, gateway) for _ in range(2)] == [False, True]
        body = {"messages": user(new_text()), "max_tokens": engine.settings.max_model_len}
        fetch(f"{gateway.url}/v1/chat/completions", body)
        assert not ids_of(engine.completions[-1])


@pytest.mark.parametrize("flags", [["a", "b"], ["m=a", "m=b"], ["m="]])
def test_each_model_takes_one_tokenizer(flags):
    with pytest.raises(SetupError, match="needs one folder"):
        load_tokenizers(flags)
