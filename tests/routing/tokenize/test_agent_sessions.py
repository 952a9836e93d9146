"""How each engine folds agents' requests. tests/engine checks the same against real engines."""

import json

import pytest

from kvatlas import InvalidRequestError
from kvatlas.text import PromptReader, Tokenizer
from kvatlas_engines import adapter_for
from tests.support.agent_sessions import RULES, SYSTEM_FIRST, claude_code, codex
from tests.support.text_requests import CHAT, MESSAGES, RESPONSES
from tests.support.tokenizer_files import TEMPLATE, write_tokenizer

ENGINES = ["vllm", "sglang"]


def last_chat(engine, session, system_first=True):
    *_, (route, body) = session
    return adapter_for(engine).renderer.chat_of(route, body, system_first)


def engine_with(tokenizer, kind):
    """It has /tokenize and count_tokens, and no render routes."""

    async def ask(path, body):
        try:
            if path == "/tokenize":
                return 200, {"tokens": list(tokenizer.encode(CHAT, body, engine=kind))}
            if path == f"{MESSAGES}/count_tokens":
                return 200, {"input_tokens": len(tokenizer.encode(MESSAGES, body, engine=kind))}
        except InvalidRequestError:
            return 400, None
        return 404, None

    return ask


@pytest.mark.parametrize("kind", ENGINES)
@pytest.mark.parametrize("agent", [claude_code, codex])
@pytest.mark.parametrize("template", [TEMPLATE, SYSTEM_FIRST], ids=["any order", "system first"])
async def test_every_turn_is_tokenized_whatever_the_template_wants(tmp_path, kind, agent, template):
    tokenizer, reader = Tokenizer(write_tokenizer(tmp_path, template)), PromptReader()
    for route, body in agent("Fix it.", 9):
        prompt = await reader.read(route, body, engine_with(tokenizer, kind), engine=kind)
        assert prompt.complete and prompt.tokens == tokenizer.encode(route, body, engine=kind)


def test_vllm_appends_later_system_messages_to_the_first():
    first, *rest = last_chat("vllm", claude_code("Fix it.", 3))["messages"]
    assert (
        first["content"]
        == f"You are a coding agent.{RULES} Only 9 steps are left.  Only 8 steps are left. "
    )
    assert [message["role"] for message in rest] == ["user", *["assistant", "tool"] * 2]


def test_sglang_adds_a_later_system_message_to_the_message_before_it():
    messages = last_chat("sglang", claude_code("Fix it.", 3))["messages"]
    as_text, as_parts = (message["content"] for message in messages if message["role"] == "tool")
    assert as_text == "line 0\n\n<system>Only 9 steps are left.</system>"
    assert as_parts[-1] == {"type": "text", "text": "<system>Only 8 steps are left.</system>"}


@pytest.mark.parametrize("kind", ENGINES)
def test_a_template_that_takes_later_system_messages_gets_them_in_place(kind):
    messages = last_chat(kind, claude_code("Fix it.", 2), system_first=False)["messages"]
    assert messages[-1] == {"role": "system", "content": " Only 9 steps are left. "}


@pytest.mark.parametrize(
    ("kind", "tools", "calls"),
    [
        ("vllm", ["shell", "apply_patch", "docs__find"], ["apply_patch", "shell", "docs__find"]),
        ("sglang", ["shell", "apply_patch"], ["apply_patch", "shell", "find"]),
    ],
)
def test_custom_and_namespaced_tools_become_functions(kind, tools, calls):
    chat = last_chat(kind, codex("Fix it.", 4))
    assert [tool["function"]["name"] for tool in chat["tools"]] == tools
    called = [c["function"] for message in chat["messages"] for c in message.get("tool_calls", ())]
    assert [call["name"] for call in called] == calls
    assert json.loads(called[0]["arguments"]) == {"input": '+ "é"\n'}


@pytest.mark.parametrize("kind", [*ENGINES, "unknown"])
async def test_what_cannot_be_tokenized_is_a_failure_and_stays_with_its_conversation(
    tmp_path, kind
):
    ask, prompts = engine_with(Tokenizer(write_tokenizer(tmp_path)), kind), []
    for task in ("Fix it.", "Test it."):
        for _, body in codex(task, 2):
            body["input"].append({"type": "local_shell_call"})
            prompts.append(await PromptReader().read(RESPONSES, body, ask, engine=kind))
    assert all(prompt.failed and not prompt.tokens for prompt in prompts)
    first, second, third, fourth = (prompt.affinity for prompt in prompts)
    assert first == second != third == fourth
