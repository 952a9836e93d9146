"""Protobuf's JSON form of a large message, made a slice at a time so that queries go on."""

import asyncio
import time
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

_SLICE_S = 0.001
_SMALL_BYTES = 1024


async def to_json(message: Message) -> bytes:
    """Convert a message to JSON. This clears some of the message's fields."""
    began = time.monotonic()

    async def convert(part: Message) -> dict[str, Any]:
        nonlocal began
        if time.monotonic() - began > _SLICE_S:
            await asyncio.sleep(0)
            began = time.monotonic()
        inner: dict[str, Any] = {}
        for field, value in part.ListFields() if part.ByteSize() > _SMALL_BYTES else ():
            if isinstance(value, Message):
                inner[field.name] = await convert(value)
            elif field.message_type and not field.message_type.GetOptions().map_entry:
                inner[field.name] = [await convert(element) for element in value]
        for name in inner:
            part.ClearField(name)
        rest = MessageToDict(
            part, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )
        return rest | inner

    converted = await convert(message)
    await asyncio.sleep(0)
    return msgspec.json.encode(converted)
