"""Speech to text. The body is a multipart form, which passes byte for byte but for its `model`."""

import re
from email.message import Message
from typing import NamedTuple

from kvatlas_engines.requests import Json
from kvatlas_routing.apis.base import Api, Work
from kvatlas_routing.errors import ApiError

_MAX_PARTS = 256
_FIELD = re.compile(rb'(?im)^content-disposition:.*?; *name="?(model|stream)"?\s*(;|$)')
_MODEL_HEAD = b'\r\nContent-Disposition: form-data; name="model"'


class _Form(NamedTuple):
    content_type: str
    delimiter: bytes
    parts: list[bytes]  # but for the model's


class _Audio(Api):
    def decode(self, content: bytes, content_type: str) -> Json:
        header = Message()
        header["content-type"] = content_type if content_type.isprintable() else ""
        if header.get_content_type() != "multipart/form-data" or not header.get_boundary():
            raise ApiError(400, "The body must be multipart/form-data.")
        delimiter = b"\r\n--" + str(header.get_boundary()).encode(errors="replace")
        _, *parts = (b"\r\n" + content).split(delimiter, _MAX_PARTS + 1)
        if not parts or not parts.pop().startswith(b"--"):
            raise ApiError(400, f"The form is cut off, or has more than {_MAX_PARTS} fields.")
        fields, kept = {}, []
        for part in parts:
            head, _, value = part[:4096].partition(b"\r\n\r\n")
            name = found[1].lower() if (found := _FIELD.search(head)) else None
            fields[name] = value.decode(errors="replace")
            if name != b"model":
                kept.append(part)
        streams = fields.get(b"stream", "").lower() in ("true", "1")
        form = _Form(content_type, delimiter, kept)
        return {"model": fields.get(b"model"), "stream": streams, "form": form}

    def encode(self, body: Json, headers: dict[str, str]) -> bytes:
        form: _Form = body["form"]
        headers["content-type"] = form.content_type
        model = b"%b\r\n\r\n%b" % (_MODEL_HEAD, body["model"].encode())
        return form.delimiter.join([b"", model, *form.parts, b"--\r\n"])[2:]


APIS = tuple(
    _Audio(path=f"/v1/audio/{task}", work=Work.RUNS_ONCE, can_stream=True)
    for task in ("transcriptions", "translations")
)
