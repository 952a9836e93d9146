import json
import random
import subprocess
import sys

import pytest

from kvatlas import InvalidRequestError, SetupError
from kvatlas.text import Tokenizer
from tests.support.text_requests import CASES, CHAT
from tests.support.tokenizer_files import SPECIAL, TEMPLATE, added, write_tokenizer

TEXT = "/v1/completions"
ECHO = "{{ messages[0].content }}{# " + " ".join(SPECIAL) + " <a> #}"


def saying(*texts, **fields):
    return {"messages": [{"role": "user", "content": text} for text in texts]} | fields


def whole(tokenizer, text):
    """A bare prompt is tokenized in one piece, after <s>."""
    return tokenizer.encode(TEXT, {"prompt": text})[1:]


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer(write_tokenizer(tmp_path))


@pytest.fixture
def encoded(tokenizer):
    """The texts that reach `tokenizers`."""
    texts, encode = [], tokenizer._pieces._encode
    tokenizer._pieces._encode = lambda text: texts.append(text) or encode(text)
    return texts


@pytest.mark.parametrize(
    "extra",
    [
        added("<a>"),
        added("<a>", lstrip=True),
        added("<a>", rstrip=True),
        added("<a>", single_word=True),
        added("word<|im_end|>"),
        added("d<|im"),
    ],
    ids=str,
)
def test_cutting_a_text_into_pieces_changes_no_id(tmp_path, extra):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, ECHO, [*map(added, SPECIAL), extra]))
    chance = random.Random(1)
    bits = [*SPECIAL, "<a>", "<|im", "word", " ", "  ", "\n", "é", "世", "🙂"]
    for _ in range(300):
        text = "".join(chance.choices(bits, k=chance.randint(1, 12)))
        assert tokenizer.encode(CHAT, saying(text)) == whole(tokenizer, text), text


def test_a_turn_tokenizes_only_what_is_new_in_it(tokenizer, encoded):
    history = [f"turn {n} " * 50 for n in range(20)]
    tokenizer.encode(CHAT, saying(*history))
    encoded.clear()
    tokenizer.encode(CHAT, saying(*history, "news"))
    assert encoded == ["<|im_start|>user\nnews"]


def test_nothing_is_remembered_across_tenants_or_salts(tokenizer, encoded):
    for tenant, salt in [("a", None), ("b", None), ("a", "s"), ("a", None)]:
        tokenizer.encode(CHAT, saying("secret", cache_salt=salt), tenant=tenant)
    assert encoded.count("<|im_start|>user\nsecret") == 3


def test_what_is_remembered_is_bounded(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path), memory_mib=0.1)
    for number in range(200):
        tokenizer.encode(CHAT, saying(f"{number} " * 500))
    assert 50_000 < tokenizer._pieces.size <= 0.1 * 2**20


@pytest.mark.parametrize(
    ("case", "engine", "present", "absent"),
    [
        ("tools", "vllm", 'rain {"at": "Zürich"}</tool_call>', '{"parameters"'),
        ("tools", "sglang", '{"parameters": {"type"', "3\nmm"),
        ("choice none", "vllm", "Rain <mm> in a café", "<think>"),
        ("choice none", "sglang", "Hello 世界", "tools"),
        ("choice named", "sglang", '"name": "now"', "rain"),
        ("reasoning", "sglang", "<think>The user", "tools"),
        ("reasoning_content", "vllm", "<think>The user", "tools"),
        ("no thinking", "vllm", "assistant\n<think></think>", "tools"),
        ("parts", "vllm", "Hi.\nWell?", "text"),
        ("parts", "sglang", "Hi. Well?", "text"),
        ("messages with tools", "vllm", "tool\n3\nmm", "ephemeral"),
        ("messages with tools", "sglang", "sure. \nBe kind.", "ephemeral"),
        ("responses with tools", "vllm", "</think><tool_call>rain", "developer"),
        ("responses with tools", "sglang", "Developer instructions:\nUse metres.", "developer"),
    ],
)
def test_a_request_is_rendered_as_its_engine_does(
    tokenizer, encoded, case, engine, present, absent
):
    tokenizer.encode(*CASES[case], engine=engine)
    assert present in "".join(encoded)
    assert absent not in "".join(encoded)


def test_a_template_that_loops_over_content_gets_parts(tmp_path):
    template = "{% for part in messages[0]['content'] %}[{{ part.text }}]{% endfor %}"
    tokenizer = Tokenizer(write_tokenizer(tmp_path, template))
    assert tokenizer.encode(CHAT, saying("word")) == whole(tokenizer, "[word]")


@pytest.mark.parametrize(
    "body",
    [
        saying([{"type": "image_url", "image_url": {"url": "data:,"}}]),
        saying("hi", chat_template="{{ 1 }}"),
        saying("hi", truncate_prompt_tokens=1),
        saying("hi", tools=[1]),
        saying(7),
        {},
    ],
    ids=str,
)
def test_what_only_an_engine_can_tell_is_refused(tokenizer, body):
    with pytest.raises(InvalidRequestError):
        tokenizer.encode(CHAT, body)


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}"])
def test_a_template_runs_in_a_sandbox(tmp_path, template):
    with pytest.raises(InvalidRequestError, match="unsafe"):
        Tokenizer(write_tokenizer(tmp_path, template)).encode(CHAT, saying("hi"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_save_them(tmp_path, tokenizer, encoding):
    folder = write_tokenizer(tmp_path / "saved", "the file of its own comes first")
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding, newline="\r\n")
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False), encoding)
    assert Tokenizer(folder).encode(*CASES["tools"]) == tokenizer.encode(*CASES["tools"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "tokenizer.json"),
        ("tokenizer.json", "version https://git-lfs", "tokenizer.json is not JSON"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not JSON"),
        ("chat_template.jinja", "{% if %}", "chat template"),
    ],
)
def test_a_broken_folder_is_refused_with_the_cause(tmp_path, name, content, cause):
    path = write_tokenizer(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(SetupError, match=cause):
        Tokenizer(tmp_path)


def test_a_missing_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(SetupError, match="not a folder"):
        Tokenizer(str(tmp_path / "absent"))


def test_only_a_tokenizer_needs_the_extra(tmp_path):
    program = (
        "import sys; sys.modules.update(tokenizers=None, jinja2=None, huggingface_hub=None); "
        "import kvatlas.text as text; text.PromptReader(); text.Tokenizer(sys.argv[1])"
    )
    command = [sys.executable, "-c", program, write_tokenizer(tmp_path)]
    assert (
        "needs the `text` extra" in subprocess.run(command, capture_output=True, text=True).stderr
    )
