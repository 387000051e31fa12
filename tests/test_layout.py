"""Which part may import which, and what has to be installed for each."""

import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = "models", "state", "stream", "roamcast"  # each imports only itself and those before it
HGARN = "models/hgarn/", "stream/hgarn/", "roamcast/training/"
SOURCES = [
    path.relative_to(ROOT).as_posix()
    for layer in LAYERS
    for path in sorted((ROOT / layer).rglob("*.py"))  # which does not follow the links
]


def imports_of(source):
    for node in ast.walk(ast.parse((ROOT / source).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{source} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def names_in(requirements):
    return {re.match(r"[\w-]+", each)[0].lower().replace("_", "-") for each in requirements}


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    ours = [
        (s, m[1])
        for s in SOURCES
        if s.startswith(layer)
        for m in imports_of(s)
        if m[0] == "roamcast"
    ]
    assert ours and not [(source, part) for source, part in ours if part not in allowed]


def module_of(source):
    name = source.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return name if source.startswith("roamcast") else f"roamcast.{name}"


def test_no_modules_import_each_other_in_a_circle():
    modules = set(map(module_of, SOURCES))
    imported = {
        module_of(source): {
            next(name for name in (".".join(parts), ".".join(parts[:-1])) if name in modules)
            for parts in imports_of(source)
            if parts[0] == "roamcast"
        }
        for source in SOURCES
    }
    assert set(TopologicalSorter(imported).static_order()) == modules  # It raises on a circle.


def test_every_library_is_declared_and_only_hgarn_needs_pytorch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    base, extra = (
        names_in(project["dependencies"]),
        names_in(project["optional-dependencies"]["hgarn"]),
    )
    providers = packages_distributions()
    for source in SOURCES:
        allowed = base | (extra if source.startswith(HGARN) else set())
        allowed |= {"pandas"} if source == "roamcast/frames.py" else set()  # the caller's own
        for library, *_ in imports_of(source):
            if library != "roamcast" and library not in sys.stdlib_module_names:
                assert names_in(providers[library]) & allowed, f"{source} imports {library}"
    assert "torch" not in base
