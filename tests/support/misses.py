"""Each cause of a miss, brought about through two gateways. Simulated and real engines share it."""

import contextlib
import uuid

import pytest

from tests.support.processes import run_kvatlas, wait_until


def words(count):
    return " ".join([uuid.uuid4().hex[:8], *(f"w{n % 10}" for n in range(count))])


class Dialogue:
    """A conversation whose turns alternate between gateways. `api` names the SDK call."""

    def __init__(self, fleet, gateways, api, stream=False, size=60):
        self.fleet, self.gateways, self.api, self.stream = fleet, list(gateways), api, stream
        self.system, self.tools = words(size), []
        self.messages = [{"role": "user", "content": words(size)}]
        self.reply = None

    def add_turn(self, size=8):
        self.messages += [
            {"role": "assistant", "content": words(size)},
            {"role": "user", "content": words(size)},
        ]

    def send(self, **fields):
        """The cause of the miss and the part that changed, by the response's headers."""
        self.gateways.reverse()
        gateway = self.gateways[0]
        fields |= {"model": gateway.model, "stream": self.stream}
        raw = getattr(self, f"_{self.api}")(gateway, fields)
        self.headers, parsed = raw.headers, raw.parse()
        self.reply = self._last_reply(list(parsed)) if self.stream else parsed
        self.fleet.settle()
        return self.headers.get("x-kvatlas-miss"), self.headers.get("x-kvatlas-changed-at")

    def _chat(self, gateway, fields):
        tools = [{"type": "function", "function": _tool(tool, "parameters")} for tool in self.tools]
        messages = [{"role": "system", "content": self.system}, *self.messages]
        fields |= {"tools": tools} if tools else {}
        create = gateway.openai.chat.completions.with_raw_response.create
        return create(messages=messages, max_tokens=1, **fields)

    def _messages(self, gateway, fields):
        """Like Claude Code, it moves its cache marker to the last message."""
        *earlier, last = self.messages
        marked = {"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}
        fields |= {"tools": [_tool(t, "input_schema") for t in self.tools]} if self.tools else {}
        return gateway.anthropic().messages.with_raw_response.create(
            system=self.system,
            messages=[*earlier, last | {"content": [marked]}],
            max_tokens=1,
            diagnostics={"previous_message_id": self.reply and self.reply.id},
            **fields,
        )

    def _responses(self, gateway, fields):
        tools = [{"type": "function", **_tool(tool, "parameters")} for tool in self.tools]
        if self.reply:
            fields["prompt_cache_options"] = {"comparison_response_id": self.reply.id}
        return gateway.openai.responses.with_raw_response.create(
            instructions=self.system,
            input=self.messages,
            tools=tools,
            max_output_tokens=1,
            **fields,
        )

    def _last_reply(self, events):
        if self.api == "messages":
            return events[0].message
        return events[-1].response if self.api == "responses" else events[-1]

    @property
    def diagnosis(self):
        """In the SDK's own field."""
        if self.api == "messages":
            return self.reply.diagnostics and self.reply.diagnostics.cache_miss_reason.type
        found = self.reply.prompt_cache_diagnostics
        return found and getattr(found, "reason", found.type)


def _tool(tool, schema_field):
    name, description = tool
    return {"name": name, "description": description, schema_field: {"type": "object"}}


_SAYS = {
    "messages": [None, None, "system_changed", "tools_changed", "messages_changed"],
    "responses": [None, "cache_hit", "input_changed", "tools_changed", "input_changed"],
}


def check_changes(dialogue):
    dialogue.tools = [(name, words(20)) for name in ("read", "write", "search")]
    said = []

    def send():
        miss = dialogue.send()
        said.append(dialogue.api != "chat" and dialogue.diagnosis)
        dialogue.add_turn()
        return miss

    assert send() == ("new", None)
    assert send() in (("new", None), (None, None))
    dialogue.system = f"It is 12:01. {dialogue.system}"
    assert send() == ("changed", "system")
    dialogue.tools[1:] = dialogue.tools[:0:-1]
    assert send() == ("changed", "tools[1]")
    dialogue.messages[1]["content"] = words(8)
    assert send() == ("changed", f"messages[{2 if dialogue.api == 'chat' else 1}]")
    assert said == _SAYS.get(dialogue.api, [False] * 5)


def check_losses(dialogue, evict):
    """`evict` is to empty the caches. The pool ends up on another version."""
    fleet = dialogue.fleet
    where = "--model", fleet.model, "--server", fleet.server.address
    assert dialogue.send() == ("new", None)
    evict()
    fleet.settle()
    assert dialogue.send() == ("evicted", None)

    holder = dialogue.headers["x-kvatlas-node"]
    with contextlib.ExitStack() as busy:
        for token in range(8):
            busy.callback(fleet.client.place(fleet.model, [token] * 50_000, nodes=[holder]).cancel)
        assert dialogue.send() == ("passed_over", None)
    story = run_kvatlas("requests", dialogue.headers["x-request-id"], *where).stdout
    assert f"Runner-up: {holder}, with " in story and "Miss:      passed_over" in story

    evict()
    moved = run_kvatlas("version", "move", uuid.uuid4().hex, "--flushed", *where)
    if moved.returncode:
        pytest.fail(moved.stderr)
    wait_until(lambda: all(n.version != "default" for n in fleet.client.nodes(fleet.model)))
    fleet.settle()
    assert dialogue.send() == ("invalidated", None)
