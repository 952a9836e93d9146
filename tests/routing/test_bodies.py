import json

import pytest

from kvatlas_engines.requests import TEXT
from kvatlas_routing.errors import ApiError
from tests.routing.rig import read_body


@pytest.mark.parametrize("element", [b"[]", b"{}", b'""', b"0", b'"\\\\",[]', b'"\\"",[]'])
def test_a_body_of_very_many_elements_is_refused_unparsed(element, monkeypatch):
    monkeypatch.setattr("msgspec.json.decode", None)
    elements = (element + b",") * ((16 << 20) // (len(element) + 1))
    with pytest.raises(ApiError, match="has more than") as refused:
        read_body(TEXT, b'{"model":"m","prompt":[' + elements + b"0]}", "")
    assert refused.value.status == 413


@pytest.mark.parametrize(
    "prompt", ['[],{"a":"\\"},' * 1_000_000, list(range(1_000_000))], ids=["text", "tokens"]
)
def test_long_prompts_pass_whatever_marks_they_hold(prompt):
    body = {"model": "m", "prompt": prompt}
    assert read_body(TEXT, json.dumps(body).encode(), "") == body
