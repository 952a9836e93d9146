"""A model's own template and tokenizer, in process."""

import json
import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvatlas.transport.errors import InvalidRequestError, SetupError
from kvatlas.transport.files import decode_text
from kvatlas_engines import ADAPTERS, adapter_for
from kvatlas_engines.rendering import Renderer
from kvatlas_engines.requests import Json
from kvatlas_routing.lanes import checkpoint
from kvatlas_routing.tokenize.contents import is_conversation, is_opaque, media_of, plain_prompt
from kvatlas_routing.tokenize.pieces import CHARACTERS_PER_S, Pieces, safe_cuts
from kvatlas_routing.tokenize.prompt import MALFORMED
from kvatlas_routing.tokenize.template import Template

_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*")
_ONLY_FOR_ENGINES = ("chat_template", "continue_final_message", "input_ids")


class Tokenizer:
    """Threads may share it. Nothing here is checked against an engine; `PromptReader` does that."""

    def __init__(self, source: str | os.PathLike[str], *, memory_mib: float = 256) -> None:
        """
        source: a folder with the model's tokenizer files, or its id on the Hugging Face hub.
        memory_mib: how much to remember of earlier turns.
        """
        try:
            folder = _folder_of(source)
            self._load(folder, int(memory_mib * 2**20))
        except ImportError as error:
            raise SetupError(
                f"a tokenizer needs the `text` extra ({error.name} is missing): "
                "pip install '.[text]'"
            ) from None
        except Exception as error:  # `tokenizers` raises no narrower class
            reason = str(error).strip().partition("\n")[0]
            raise SetupError(f"cannot load the tokenizer {source}: {reason}") from None

    @property
    def has_template(self) -> bool:
        """Without one, as for a model that renders in code, it can encode no chats."""
        return bool(self._templates)

    def encode(
        self, route: str, body: Json, *, engine: str = "vllm", tenant: str = ""
    ) -> Sequence[int]:
        """The ids that `engine` makes of a request. InvalidRequestError if only it can tell."""
        renderer, is_chat = adapter_for(engine).renderer, is_conversation(route)
        try:
            if is_opaque(body) or (is_chat and any(map(body.get, _ONLY_FOR_ENGINES))):
                raise ValueError("one of its fields changes the prompt inside the engine")
            if is_chat:
                text = self._render(
                    renderer.chat_of(route, body, engine in self._system_first), renderer
                )
            elif isinstance(given := plain_prompt(route, body), str):
                text = given
            else:
                return given
            if renderer.adds_special_tokens(body, default=not is_chat):
                checkpoint(len(text) / CHARACTERS_PER_S)
                return array("I", self._encoder.encode(text, add_special_tokens=True).ids)
            return self._pieces.encode(text, hash((tenant, body.get("cache_salt"))))
        except MALFORMED as error:
            raise InvalidRequestError(f"the request cannot be tokenized here: {error}") from None

    def _render(self, chat: Json, renderer: Renderer) -> str:
        if any(media_of(chat["messages"])):
            raise ValueError("it has media")
        name = "tool_use" if chat.get("tools") and "tool_use" in self._templates else "default"
        if not (template := self._templates.get(name)):
            raise ValueError("the model has no chat template")
        return template.render(renderer.template_variables(chat, template))

    def _load(self, folder: Path, memory_bytes: int) -> None:
        config = _read_json(folder / "special_tokens_map.json")
        config |= _read_json(folder / "tokenizer_config.json")
        special, sources = _special_tokens(config), _template_sources(folder, config)
        self._templates = {name: Template(source, special) for name, source in sources.items()}
        self._system_first = {
            kind
            for kind, adapter in ADAPTERS.items()
            for template in self._templates.values()
            if adapter.renderer.wants_system_first(template.try_bare)
        }
        if not (definition := _read_json(folder / "tokenizer.json")):
            raise ValueError("it has no tokenizer.json")
        self._encoder = encoder = _encoder_of(json.dumps(definition))
        used = "\n".join([*sources.values(), *special.values()])
        cuts = safe_cuts(definition.get("added_tokens", []), used.__contains__)
        self._pieces = Pieces(
            lambda text: encoder.encode(text, add_special_tokens=False).ids, cuts, memory_bytes
        )


class _Unlocked:
    """Before `tokenizers` 1.0, only encoding a batch lets other threads run meanwhile."""

    def __init__(self, tokenizer: Any) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer

    def encode(self, text: str, add_special_tokens: bool) -> Any:
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]


def _encoder_of(definition: str) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    if not hasattr(tokenizer, "compile"):
        return _Unlocked(tokenizer)
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()


def folder_at_hand(source: str) -> Path | None:
    """The folder of that name, or the hub's cache of that model. Nothing is downloaded."""
    try:
        folder = Path(source) if Path(source).is_dir() else _snapshot(source, local_files_only=True)
        return folder if (folder / "tokenizer.json").is_file() else None
    except (ImportError, OSError, ValueError):
        return None


def _folder_of(source: str | os.PathLike[str]) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not isinstance(source, str) or source.startswith(("/", ".", "~")):
        raise ValueError("it is not a folder")
    return _snapshot(source, local_files_only=False)


def _snapshot(hub_id: str, local_files_only: bool) -> Path:
    from huggingface_hub import snapshot_download

    files = list(_FILES)
    return Path(snapshot_download(hub_id, allow_patterns=files, local_files_only=local_files_only))


def _read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from None


def _special_tokens(config: Json) -> dict[str, str]:
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    texts = {n: t.get("content") if isinstance(t, dict) else t for n, t in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _template_sources(folder: Path, config: Json) -> dict[str, str]:
    """By name. A model may have one for requests with tools."""
    if (path := folder / "chat_template.jinja").exists():
        return {"default": decode_text(path.read_bytes())}
    given = (config | _read_json(folder / "chat_template.json")).get("chat_template") or []
    if isinstance(given, str):
        return {"default": given}
    return {each["name"]: each["template"] for each in given}
