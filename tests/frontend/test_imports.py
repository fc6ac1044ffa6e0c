"""Imports and includes point one way, as docs/architecture.md draws them."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE, CSRC = ROOT / "flash_attn", ROOT / "csrc"

# A part may use itself and the layers before its own. A folder stands for all that it holds, and
# the longest match counts.
PYTHON_LAYERS = [
    {"_core"},
    {"_problem"},
    {"backends"},
    {"_torch", "utils"},
    {"bert_padding", "flash_attn_interface", "masks", "ops"},
    {"__init__", "fp8", "layers", "losses"},
    {"distributed", "jax/_backends"},
    {"integrations", "jax/_transforms"},
    {"_verify", "jax/_api"},
    {"jax/_ring"},
    {"jax/__init__", "jax/flax"},
    {"bench"},
    {"_cli"},
    {"__main__"},
]
CPP_LAYERS = [
    {"core"},
    {"cuda/ptx", "hip"},
    {"cuda/common"},
    {"cuda/helpers"},
    {"cuda/host"},
    {"cuda/decode", "cuda/sm80", "cuda/sm90"},
    {"cuda/bias"},
    {"cuda/short"},
    {"cuda/medium"},
    {"cuda/api"},
    {"bindings"},
]


def part_of(path, layers):
    """The part that holds a path without its suffix, and its rank. A loose file has none."""
    ranks = {part: rank for rank, layer in enumerate(layers) for part in layer}
    parts = [part for part in ranks if f"{path}/".startswith(f"{part}/")]
    assert parts, f"{path} lies in no layer"
    part = max(parts, key=len)
    return part, ranks[part]


def trespasses(user, used, layers):
    own, rank = part_of(user, layers)
    found = {path: part_of(path, layers) for path in used}
    return [path for path, (part, other) in found.items() if part != own and other >= rank]


def imported_by(path):
    """Modules of the package, as paths within it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if f"{name}.".startswith("flash_attn."):
                    yield module_of(ROOT / name.replace(".", "/"))


def module_of(path):
    if path.is_dir():
        return stem(path / "__init__.py", PACKAGE)
    return stem(path, PACKAGE) if path.with_suffix(".py").exists() else module_of(path.parent)


def stem(path, folder):
    return path.relative_to(folder).with_suffix("").as_posix()


def each(folder, pattern):
    paths = sorted(path for path in folder.rglob(pattern) if path.suffix != ".txt")
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(folder)))


@each(PACKAGE, "*.py")
def test_nothing_is_imported_from_above(path):
    assert trespasses(stem(path, PACKAGE), imported_by(path), PYTHON_LAYERS) == []


@each(CSRC, "*.*")
def test_nothing_is_included_from_above(path):
    included = re.findall(r'#include "((?:bindings|core|cuda|hip)/[\w/]+)', path.read_text())
    assert trespasses(stem(path, CSRC), included, CPP_LAYERS) == []


def test_a_trespass_is_found():
    used = ["core/mask", "cuda/sm90/gemm", "cuda/sm80/gemm", "cuda/api"]
    assert trespasses("cuda/sm90/forward", used, CPP_LAYERS) == used[2:]
    with pytest.raises(AssertionError, match="lies in no layer"):
        trespasses("jax/_loose", [], PYTHON_LAYERS)


@pytest.mark.parametrize("folder", ["_core", "jax"])
def test_what_jax_needs_imports_no_torch(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        allowed = ("_core/", "jax/", "backends/neuron/")
        assert not [name for name in imported_by(path) if not name.startswith(allowed)], path
        assert not re.search(r"(?m)^\s*(import|from) torch\b", path.read_text()), path
