"""In CI, the tests run on the build that users get."""

import importlib
import os
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.skipif(not os.environ.get("COMPILED"), reason="needs `make test COMPILED=1`")
def test_the_decision_path_is_compiled():
    patterns = (CHECKOUT / "compiled.txt").read_text().split()
    sources = [
        path.relative_to(CHECKOUT) for pattern in patterns for path in CHECKOUT.glob(pattern)
    ]
    modules = [importlib.import_module(".".join(p.with_suffix("").parts[1:])) for p in sources]
    assert {Path(module.__file__).suffix for module in modules} == {".so"}
