"""Our ids against those of `transformers`, for the chat templates of many model families.

The templates are those that TRL ships. Each is given two real vocabularies, a byte-level one and a
SentencePiece one, to which its own special tokens are added.
"""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from kvatlas import InvalidRequestError
from kvatlas.text import Tokenizer
from kvatlas_engines import adapter_for
from tests.engine.engines import MODEL, python_of
from tests.support.text_requests import CHAT, TOOLS
from tests.support.tokenizer_files import added

pytestmark = pytest.mark.engine

FAMILIES = [
    *("cohere2", "deepseekv3", "gemma3", "gemma4", "glm4moe", "gptoss", "lfm2", "llama3_1"),
    *("mistral", "nemotron_3_nano", "olmo3_instruct", "phi4", "qwen2_5", "qwen3", "qwen3_coder"),
    "smollm2",
]
VOCABULARIES = [MODEL, "google-t5/t5-small"]
CONVERSATIONS = 60
MARKER = re.compile(r"<[|\uff5c][^<>'\"\s{}]+>|</?[a-z_]{3,20}>|\[/?[A-Z_]{4,20}\]")
WORDS = [
    *("the", "cache", "def f(x):", "{{ x }}", '"', "\\", "1234567", "<", "<|", "|>", "&"),
    *(" ", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "\u200d", "\u2028"),
    *("naïve", "e\u0301", "世界", "مرحبا", "Привет", "👩‍👩‍👧", "\U0001d54f", "\ufb01"),
]


def write_model(folder, template, vocabulary):
    definition = json.loads(Path(hf_hub_download(vocabulary, "tokenizer.json")).read_text())
    markers = sorted({*MARKER.findall(template), "<s>", "</s>"})
    words = definition["model"]["vocab"]
    known = {*(words if isinstance(words, dict) else dict(words))}
    new = [added(marker) for marker in markers if marker not in known]
    definition["added_tokens"] += [t | {"id": len(words) + n} for n, t in enumerate(new)]
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return markers


def conversation(chance, markers):
    """Each of its turns as a request, so that earlier ones are remembered."""

    def said(role, **more):
        text = "".join(chance.choices(WORDS * 2 + markers, k=chance.randint(1, 25)))
        return {"role": role, "content": text} | more

    fields = {"tools": TOOLS} if chance.random() < 0.4 else {}
    if chance.random() < 0.3:
        fields["chat_template_kwargs"] = {"enable_thinking": chance.random() < 0.5}
    messages = [said("system")] * chance.randint(0, 1)
    for _ in range(chance.randint(1, 4)):
        messages = [*messages, said("user")]
        yield {"messages": messages} | fields
        if "tools" in fields and chance.random() < 0.5:
            function = {"name": "rain", "arguments": json.dumps({"at": said("")["content"]})}
            call = {"id": "call12345", "type": "function", "function": function}
            calling = said("assistant", tool_calls=[call])
            messages = [*messages, calling, said("tool", tool_call_id="call12345")]
            yield {"messages": messages} | fields
        thought = {"reasoning_content": said("")["content"]} if chance.random() < 0.4 else {}
        messages = [*messages, said("assistant", **thought)]


def our_ids(tokenizer, body):
    try:
        return list(tokenizer.encode(CHAT, body))
    except InvalidRequestError:
        return None


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """Both sides' ids, by family and vocabulary."""
    if not os.environ.get("CHAT_TEMPLATES"):
        pytest.fail("run `make test-engine`, or set CHAT_TEMPLATES to TRL's folder of them", False)
    root, folders, ours, asked = tmp_path_factory.mktemp("models"), {}, {}, {}
    for family in FAMILIES:
        template = Path(os.environ["CHAT_TEMPLATES"], f"{family}.jinja").read_text()
        for vocabulary in VOCABULARIES:
            folder = folders[family, vocabulary] = str(root / str(len(folders)))
            markers, chance = write_model(Path(folder), template, vocabulary), random.Random(family)
            bodies = [b for _ in range(CONVERSATIONS) for b in conversation(chance, markers)]
            tokenizer = Tokenizer(folder)
            ours[folder] = [our_ids(tokenizer, body) for body in bodies]
            # What an engine hands to `transformers`. test_text.py checks that step.
            loaded = tokenizer._templates["default"]
            asked[folder] = [
                adapter_for("vllm").renderer.template_variables(body, loaded) for body in bodies
            ]
            for variables in asked[folder]:
                del variables["add_generation_prompt"]
    command = [python_of("VLLM_PYTHON"), Path(__file__).with_name("reference_ids.py")]
    theirs = json.loads(subprocess.check_output(command, input=json.dumps(asked).encode()))
    return {key: (ours[folder], theirs[folder]) for key, folder in folders.items()}


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_our_ids_are_those_of_transformers(compared, family, vocabulary):
    ours, theirs = compared[family, vocabulary]
    assert sum(ids is not None for ids in theirs) >= CONVERSATIONS
    assert [n for n, ids in enumerate(ours) if ids != theirs[n]] == []
