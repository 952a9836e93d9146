"""A model's chat template, run in a sandbox with the names that `transformers` gives it."""

import json
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from kvatlas_engines.requests import Json
from kvatlas_routing.lanes import checkpoint

if TYPE_CHECKING:
    from jinja2 import Environment, nodes


class Template:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        from jinja2 import TemplateSyntaxError

        self._source, environment = source, _environment()
        try:
            tree = environment.parse(source)
            self._template = environment.from_string(_with_checkpoints(tree), special_tokens)
        except TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of its chat template: {error.message}") from None
        # Engines pass content as a list of parts only to a template that loops over it.
        self.reads_parts = _loops_over_content(tree)
        self.knows_developers = "'developer'" in source or '"developer"' in source

    def render(self, variables: Json) -> str:
        try:
            return self._template.render({"documents": None} | variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template failed: {error}") from None

    def try_bare(self, messages: list[Json]) -> str | None:
        """As engines try a template at their start: with no special tokens, filters or helpers."""
        from jinja2.ext import loopcontrols
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        bare = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
        )
        try:
            return bare.from_string(self._source).render(
                messages=messages, add_generation_prompt=False
            )
        except Exception:
            return None


def _environment() -> "Environment":
    from jinja2 import pass_context
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """Marks the assistant's text for training, and changes nothing in it."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> "list[nodes.Node]":
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, Generation]
    )
    environment.filters["tojson"] = _to_json
    # A filter that takes the context is never evaluated at compile time.
    environment.filters["checkpoint"] = pass_context(lambda *_: checkpoint())
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
    return environment


def _with_checkpoints(tree: "nodes.Template") -> "nodes.Template":
    """Lets every loop and macro be stopped. Templates that look ahead take quadratic time."""
    from jinja2 import nodes

    blocks: list[nodes.For | nodes.Macro] = [*tree.find_all(nodes.For), *tree.find_all(nodes.Macro)]
    for block in blocks:
        call = nodes.Filter(nodes.Const(None), "checkpoint", [], [], None, None)
        block.body.insert(0, nodes.ExprStmt(call, lineno=block.lineno))
    return tree


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _loops_over_content(tree: "nodes.Template") -> bool:
    from jinja2 import nodes

    def is_content(node: nodes.Node | None) -> bool:
        match node:
            case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
                return is_content(inner)
            case nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=name)):
                return bool(name == "content")
        return isinstance(node, nodes.Name) and node.name == "content"

    return any(is_content(loop.iter) for loop in tree.find_all(nodes.For))
