"""Whole sessions in the shapes that Claude Code and Codex send, as (route, body) for each turn."""

import json
import uuid

from tests.support.text_requests import MESSAGES, RESPONSES, SCHEMA, texts
from tests.support.tokenizer_files import TEMPLATE

# As Qwen 3.5's template does, it refuses a system message anywhere but at the start.
SYSTEM_FIRST = TEMPLATE.replace(
    "{%- for message in messages -%}\n",
    "{%- for message in messages -%}\n"
    "{%- if message.role == 'system' and not loop.first -%}"
    "{{ raise_exception('System message must be at the beginning.') }}"
    "{%- endif -%}\n",
)
RULES = "You are a careful engineer. Read before you write, and say what you ran. " * 3
CACHED = {"cache_control": {"type": "ephemeral"}}


def attribution():
    return {"type": "text", "text": f"x-anthropic-billing-header: cch={uuid.uuid4().hex[:5]};"}


def claude_code(task, turns):
    """It adds reminders as system messages, and moves `cache_control` to the last block."""
    tools = [
        {"name": name, "description": name, "input_schema": SCHEMA} for name in ("Read", "Bash")
    ]
    messages = [{"role": "user", "content": texts("<system-reminder>Hi</system-reminder>", task)}]
    for turn in range(turns):
        *earlier, last = messages
        if isinstance(last["content"], list):
            last = last | {"content": [*last["content"][:-1], last["content"][-1] | CACHED]}
        system = [attribution(), *texts("You are a coding agent."), texts(RULES)[0] | CACHED]
        yield (
            MESSAGES,
            {"system": system, "tools": tools, "messages": [*earlier, last], "max_tokens": 2},
        )

        thought = {"type": "thinking", "thinking": f"Step {turn} is next.", "signature": "s"}
        call = {"type": "tool_use", "id": f"t{turn}", "name": "Read", "input": {"at": f"é{turn}"}}
        output = texts(f"line {turn}", "end") if turn % 2 else f"line {turn}"
        result = {"type": "tool_result", "tool_use_id": f"t{turn}", "content": output}
        messages += [
            {"role": "assistant", "content": [thought, *texts("Let me look."), call]},
            {"role": "user", "content": [result, *texts("Go on.")[: turn % 4 == 2]]},
        ]
        if turn % 3 != 2:
            reminder = f" Only {9 - turn} steps are left. "
            messages.append(
                {"role": "system", "content": texts(reminder) if turn % 2 else reminder}
            )


def codex(task, turns):
    """It has custom and namespaced tools, and adds developer messages along the way."""
    function = {"type": "function", "description": "Runs it", "parameters": SCHEMA, "strict": False}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        function | {"name": "shell"},
        {"type": "custom", "name": "apply_patch", "description": "Edits", "format": grammar},
        {
            "type": "namespace",
            "name": "docs",
            "description": "",
            "tools": [function | {"name": "find"}],
        },
    ]

    def message(role, *words, kind="input_text"):
        return {"type": "message", "role": role, "content": texts(*words, kind=kind)}

    items = [message("developer", "Stay in the sandbox.", "Ask first."), message("user", task)]
    for turn in range(turns):
        body = {"instructions": RULES, "input": list(items), "tools": tools, "tool_choice": "auto"}
        yield RESPONSES, body | {"store": False, "max_output_tokens": 2}

        call = {"call_id": f"c{turn}"}
        thought = texts(f"Step {turn}.", kind="reasoning_text")
        items.append({"type": "reasoning", "id": f"r{turn}", "summary": [], "content": thought})
        if turn % 3 == 0:
            items += [
                call | {"type": "custom_tool_call", "name": "apply_patch", "input": '+ "é"\n'},
                call | {"type": "custom_tool_call_output", "output": "Done."},
            ]
        else:
            name = {"name": "shell"} if turn % 3 == 1 else {"name": "find", "namespace": "docs"}
            output = texts("a", "b", kind="input_text") if turn % 2 else "nothing"
            items += [
                message("assistant", "Looking.", kind="output_text"),
                call | name | {"type": "function_call", "arguments": json.dumps({"at": str(turn)})},
                call | {"type": "function_call_output", "output": output},
            ]
        if turn % 4 == 1:
            items += [message("developer", f"Approvals changed {turn}."), message("user", "Go on.")]
