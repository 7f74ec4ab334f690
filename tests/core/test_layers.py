"""Imports run one way, and the docs and examples use public names only."""

import ast
import importlib
import pathlib
import re

import protorail_jax

PACKAGE = pathlib.Path(protorail_jax.__file__).parent
# Each imports only from the lines above it.
LAYERS = [
    "core",
    "settings",
    "policy",
    "model simulator telemetry",
    "learning planner advice",
    "kitl baselines",
    "evaluation",
    "trained planning report",
    "rates",
    "platforms",
    "jobs",
    "experiment",
    "api cli",
]
LEVEL = {name: level for level, line in enumerate(LAYERS) for name in line.split()}


def imported(source):
    """(module, name) of every import of this package, also inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (
                (node.module, each.name) for each in node.names if node.module.startswith(PACKAGE.name)
            )
        elif isinstance(node, ast.Import):
            yield from ((each.name, None) for each in node.names if each.name.startswith(PACKAGE.name))


def test_no_import_runs_back_up_or_sideways():
    wrong = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module, name in imported(path.read_text()):
            other = [*module.split("."), name][1]
            if other not in (own, "__version__", None) and LEVEL[other] >= LEVEL[own]:
                wrong.append(f"{path.relative_to(PACKAGE)} imports {other}")
    assert wrong == []


def test_docs_and_examples_import_public_names_only():
    root = PACKAGE.parent
    pages = [path.read_text() for path in (root / "README.md", *root.glob("docs/*.md"))]
    sources = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL)]
    sources += [path.read_text() for path in root.glob("examples/*.py")]
    packages = {"model", "learning", "kitl", "simulator", "planner"}
    for module, name in (pair for source in sources for pair in imported(source)):
        assert module.count(".") <= 1, module
        assert name in (None, *packages, *importlib.import_module(module).__all__), f"{module}.{name}"
