"""`--tokenizer`, before a simulated engine that has a real one and vLLM's render routes."""

import pytest

from kvatlas import SetupError
from kvatlas_routing.tokenize.pools import load_tokenizers
from tests.gateway.rig import Gateway, new_text, user
from tests.support.engines import Fleet
from tests.support.processes import Processes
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


@pytest.mark.parametrize("flags", [["a", "b"], ["m=a", "m=b"], ["m="]])
def test_each_model_takes_one_tokenizer(flags):
    with pytest.raises(SetupError, match="needs one folder"):
        load_tokenizers(flags)
