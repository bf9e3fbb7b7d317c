"""Imports follow the layers of the architecture, as read from the source."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import jaxsingreg

PACKAGE = Path(jaxsingreg.__file__).parent
# A part imports from itself and from earlier layers, but not from a neighbour.
LAYERS = [
    {"_core"},
    {"_distributions"},
    {"_regression"},
    {"_descent", "_inference", "_studies", "eiv", "nn", "sysid"},
    {"estimator", "plot"},
    {"__init__"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
REQUIRED = {"equinox", "jax", "jaxtyping", "numpy", "optax", "tqdm", *sys.stdlib_module_names}
EXTRAS = {"estimator": {"narwhals", "sklearn"}, "plot": {"matplotlib"}, "sysid": {"control"}}
PRIVATE = ("jax._src", "equinox.internal", "equinox._", "optax._src")


def part_of(path):
    return path.relative_to(PACKAGE).with_suffix("").parts[0]


def imports(path):
    """The full name of everything that a file imports, inside functions too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(part, name):
    root, *rest = name.split(".")
    if root != "jaxsingreg":
        return root in REQUIRED | EXTRAS.get(part, set()) and not name.startswith(PRIVATE)
    target = rest[0] if rest and rest[0] in DEPTH else "__init__"
    return target == part or DEPTH[target] < DEPTH[part]


def test_every_part_has_a_layer():
    assert {part_of(path) for path in PACKAGE.rglob("*.py")} == set(DEPTH)


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_a_part_imports_only_from_below(part):
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in PACKAGE.rglob("*.py")
        if part_of(path) == part
        for name in imports(path)
        if not is_allowed(part, name)
    ]
    assert not wrong


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("_core", "jaxsingreg._regression.fit.fit"),
        ("sysid", "jaxsingreg.eiv.tls"),
        ("nn", "jaxsingreg.fit"),
        ("_regression", "scipy.linalg"),
        ("eiv", "matplotlib.pyplot"),
        ("_core", "jax._src.core"),
    ],
)
def test_the_rule_refuses_each_kind_of_wrong_import(part, name):
    assert not is_allowed(part, name)
