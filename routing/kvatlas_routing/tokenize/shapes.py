"""A request's shape: all that decides how it is rendered, apart from its words."""

from collections.abc import Iterator
from typing import Any

from kvatlas_engines.requests import Json

# Fields that some engine hands to a template, or acts on while it renders.
_SWITCHES = (
    "add_generation_prompt",
    "add_special_tokens",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "functions",
    "output_config",
    "reasoning",
    "reasoning_effort",
    "response_format",
    "task",
    "text",
    "thinking",
    "tool_choice",
    "truncation",
)
_NAMING_A_KIND = ("type", "role", "effort", "status", "phase", "reasoning_effort", "tool_choice")
_LISTS = ("system", "messages", "input", "tools")
# What lies inside these is the caller's own data, which is rendered as it is.
_DATA = ("parameters", "input_schema", "input", "arguments", "schema", "cache_control")
_DEEPEST = 4
_LONGEST_WORD = 32


def shape_of(route: str, body: Json, engine: str) -> str:
    """It reads well enough for a log, and holds none of the request's text."""
    traits = {_trait(name, body[name], 0) for name in _SWITCHES if body.get(name) is not None}
    for name in _LISTS:
        if isinstance(items := body.get(name), list) and items:
            traits.update(f"{name}[{trait}]" for trait in _kinds(items, 0))
    turns = body.get("messages") or body.get("input")
    if isinstance(turns, list) and turns:
        roles = [turn.get("role") for turn in turns]
        traits.add(_trait("last", {"role": roles[-1]}, 0))
        if "system" in roles[1:]:
            traits.add("later system")
    return " ".join([engine, route, *sorted(traits)]).strip()


def _kinds(items: list[Any], depth: int) -> set[str]:
    return {",".join(_fields(i, depth)) if isinstance(i, dict) else "text" for i in items}


def _fields(value: Json, depth: int) -> Iterator[str]:
    for name, inner in value.items():
        yield name if name in _DATA else _trait(name[:_LONGEST_WORD], inner, depth + 1)


def _trait(name: str, value: object, depth: int) -> str:
    if isinstance(value, str):
        return f"{name}={value[:_LONGEST_WORD]}" if name in _NAMING_A_KIND else name
    if value is None or isinstance(value, bool):
        return f"{name}={value}"
    if isinstance(value, dict) and depth < _DEEPEST:
        return f"{name}({','.join(_fields(value, depth))})"
    if isinstance(value, list) and depth < _DEEPEST:
        several = "+" if len(value) > 1 else ""
        return f"{name}[{'|'.join(sorted(_kinds(value, depth)))}]{several}"
    return name
