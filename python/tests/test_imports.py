"""The package has no import cycle, not even in a function or under `TYPE_CHECKING`."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest


def check_imports(package):
    """Raises `CycleError`, with the modules of a cycle in the package at this path."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for file in package.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in files}
    assert len(graph) > 1
    for name, file in files.items():
        imported = graph[name.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                written = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(written, name.rpartition(".")[0])
                members = (f"{source}.{alias.name}" for alias in node.names)
                imported.update(member if member in graph else source for member in members)
    graphlib.TopologicalSorter(graph).prepare()


def test_the_package_has_no_cycle():
    check_imports(Path(__file__).parents[1] / "tensorwire")


@pytest.mark.parametrize(
    "source",
    [
        "import sample.high",
        "from sample import high",
        "from .high import Name",
        "from sample import Name",
        "def hidden():\n    from . import high",
        "if TYPE_CHECKING:\n    from sample.high import Name",
    ],
)
def test_a_cycle_is_found_in_every_form(tmp_path, source):
    package = tmp_path / "sample"
    package.mkdir()
    (package / "__init__.py").write_text("from sample.high import Name")
    (package / "high.py").write_text("from sample import low")
    (package / "low.py").write_text("import os  # not sample.high")
    check_imports(package)
    (package / "low.py").write_text(source)
    with pytest.raises(graphlib.CycleError, match=r"sample\.low"):
        check_imports(package)
