"""Rules of the source that no linter checks."""

import ast
from collections import Counter
from pathlib import Path

from kvatlas_engines import ADAPTERS

CHECKOUT = Path(__file__).parents[1]
SOURCE = {
    path.relative_to(CHECKOUT): ast.parse(path.read_text())
    for path in CHECKOUT.glob("[!.]*/kvatlas*/**/*.py")
    if "_pb2" not in path.name and path.relative_to(CHECKOUT).parts[0] != "build"
}


def test_only_its_own_folder_names_an_engine():
    """But for the default of a public argument, and for the simulator, which imitates them."""
    found = []
    for path, tree in SOURCE.items():
        nodes = list(ast.walk(tree))
        defaults = {d for n in nodes if isinstance(n, ast.arguments) for d in n.kw_defaults}
        names = {n.value for n in nodes if isinstance(n, ast.Constant) and n not in defaults}
        if path.parts[0] != "simulator":
            found += [(path, kind) for kind in names & ADAPTERS.keys() if kind not in path.parts]
    assert len(SOURCE) > 200 and not found


def test_no_class_name_is_used_twice():
    classes = (
        node for tree in SOURCE.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    counts = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == []
