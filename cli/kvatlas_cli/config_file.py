"""The YAML file of `kvatlas config`. Its keys are the fields of the message `FleetConfig`.

It is read as a tree of nodes, which know their lines and keep their text. So `admission: off` is no
boolean, and the version `1.10` is no number.
"""

from collections.abc import Iterator
from typing import Any

import yaml
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from kvatlas import InvalidRequestError
from kvatlas.transport.files import decode_text
from kvatlas_core.placement.weights import WEIGHTS
from kvatlas_proto.v1.admin_pb2 import ApplyConfigRequest, FleetConfig

FORMAT = 1
MAX_BYTES = 2 << 20
_MAX_VALUES = 200_000  # with aliases, a short file can stand for many more
_SECTIONS = ["format", "pools", "tenants"]
_BOOLEANS = yaml.SafeLoader.bool_values
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_NUMBERS: dict[int, type] = {FieldDescriptor.TYPE_DOUBLE: float, FieldDescriptor.TYPE_UINT32: int}

_Entries = dict[str, tuple[yaml.Node, yaml.Node]]


def to_yaml(config: FleetConfig) -> str:
    """Equal configs give equal text."""
    decided = MessageToDict(config, preserving_proto_field_name=True)
    return yaml.safe_dump({"format": FORMAT, "pools": {}} | decided, allow_unicode=True)


def from_yaml(content: bytes, name: str) -> ApplyConfigRequest:
    """`name` is the file's, for errors."""
    if len(content) > MAX_BYTES:
        raise InvalidRequestError(f"{name} is over {MAX_BYTES >> 20} MiB")
    try:
        return _ConfigReader().read(yaml.compose(decode_text(content, "strict"), yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InvalidRequestError(f"{name}{line}: {cause}") from None
    except UnicodeError:
        raise InvalidRequestError(f"{name} is not text in UTF-8") from None
    except yaml.reader.ReaderError:
        raise InvalidRequestError(f"{name} has a control character; is it text in UTF-8?") from None
    except RecursionError:
        raise InvalidRequestError(f"{name} is nested too deeply") from None


class _ConfigReader:
    def __init__(self) -> None:
        self._values = 0

    def read(self, root: yaml.Node | None) -> ApplyConfigRequest:
        if root is None:
            raise yaml.MarkedYAMLError(problem="it is empty")
        top, request = self._entries(root), ApplyConfigRequest()
        key, value = top.get("format", (None, None))
        if key and value and value.value != str(FORMAT):
            raise _error(key, f"this release reads only format {FORMAT}")
        for name, (key, _) in top.items():
            if name not in _SECTIONS:
                raise _unknown(key, _SECTIONS)
        pools, tenants = (self._entries(top[n][1]) if n in top else {} for n in _SECTIONS[1:])
        for name, (_, tenant) in tenants.items():
            self._fill(request.config.tenants[name], tenant)
        for model, (_, pool) in pools.items():
            self._fill(request.config.pools[model], pool)
            if "drained_nodes" in self._entries(pool):
                request.pools_with_drains.append(model)
        return request

    def _fill(self, message: Message, node: yaml.Node) -> None:
        fields = message.DESCRIPTOR.fields_by_name
        for name, (key, value) in self._entries(node).items():
            if name not in fields:
                raise _unknown(key, list(fields))
            self._set(message, fields[name], value)

    def _set(self, message: Message, field: Any, node: yaml.Node) -> None:
        target, inner = getattr(message, field.name), field.message_type
        if inner and inner.GetOptions().map_entry:
            for name, (key, value) in self._entries(node).items():
                if field.name == "weights" and name not in WEIGHTS:
                    raise _unknown(key, list(WEIGHTS))
                target[name] = _scalar(inner.fields_by_name["value"], value)
        elif isinstance(target, Message):
            self._fill(target, node)
        elif isinstance(target, str | int | float):
            setattr(message, field.name, _scalar(field, node))
        elif inner:
            for item in self._items(node):
                self._fill(target.add(), item)
        else:
            target.extend(_scalar(field, item) for item in self._items(node))

    def _entries(self, node: yaml.Node) -> _Entries:
        """A mapping's keys and values by name, with those that `<<` merges in."""
        if node.tag == _NULL:
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise _error(node, "expected lines of the form `key: value`")
        merged: _Entries = {}
        own: _Entries = {}
        for key, value in self._counted(node):
            if key.tag == _MERGE:
                sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for source in reversed(sources):
                    merged |= self._entries(source)
            elif not isinstance(key, yaml.ScalarNode):
                raise _error(key, "a key must be a name")
            elif key.value in own:
                raise _error(key, f"the key {key.value!r:.80} is there twice")
            else:
                own[key.value] = key, value
        return merged | own

    def _items(self, node: yaml.Node) -> Iterator[yaml.Node]:
        if node.tag != _NULL and not isinstance(node, yaml.SequenceNode):
            raise _error(node, "expected a list, such as [a, b]")
        return iter(()) if node.tag == _NULL else self._counted(node)

    def _counted(self, node: yaml.Node) -> Iterator[Any]:
        self._values += len(node.value)
        if self._values > _MAX_VALUES:
            raise _error(node, f"the file has more than {_MAX_VALUES:,} values")
        yield from node.value


def _scalar(field: Any, node: yaml.Node) -> Any:
    if field.type == FieldDescriptor.TYPE_BOOL:
        if (word := str(node.value).lower()) not in _BOOLEANS:
            raise _error(node, "expected true or false")
        return _BOOLEANS[word]
    kind = _NUMBERS.get(field.type, str)
    wanted = {float: "a number", int: "a whole number", str: "a name"}[kind]
    if not isinstance(node, yaml.ScalarNode) or node.tag == _NULL:
        raise _error(node, f"expected {wanted}")
    try:
        is_percent = kind is float and node.value.endswith("%")
        value = float(node.value[:-1]) / 100 if is_percent else kind(node.value)
        node.value.encode()
        if kind is int and not 0 <= value < 2**32:
            raise ValueError
    except ValueError:
        raise _error(node, f"expected {wanted}, not {node.value!r:.80}") from None
    return value


def _unknown(key: yaml.Node, known: list[str]) -> yaml.MarkedYAMLError:
    return _error(key, f"unknown key {key.value!r:.80}; there are {', '.join(known)}")


def _error(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
