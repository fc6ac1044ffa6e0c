"""Imports point one way, as docs/architecture.md draws them."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "flash_attn"

WITHOUT_TORCH = {"_bounds", "_checks", "_environment", "_extension", "_kernel_facts", "_warnings"}
# Each may import from its own layer and those before it.
LAYERS = [
    WITHOUT_TORCH,
    {"_dropout", "_indices", "_problem", "_rotary", "_sizes"},
    {"backends"},
    {"_arguments", "_autograd", "_operators", "_passes", "_probabilities"},
    {"_calls", "_compat", "_kvcache", "bert_padding", "flash_attn_interface", "layers", "ops"},
    {"__init__", "distributed", "jax"},
    {"integrations"},
    {"__main__", "_cases", "_cli", "_devices", "_oracle", "bench"},
]
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}
PARTS = sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")})


def imported_by(part):
    """Dotted names, less the leading `flash_attn`."""
    for path in [PACKAGE / part] if part.endswith(".py") else (PACKAGE / part).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                yield from (x.partition(".")[2] for x in names if x.startswith("flash_attn."))


@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_imported_from_above(part):
    rank = RANKS[part.removesuffix(".py")]
    ranks = {name: RANKS.get(name.split(".")[0], RANKS["__init__"]) for name in imported_by(part)}
    assert not [name for name in ranks if ranks[name] > rank]


def test_jax_uses_nothing_that_needs_torch():
    allowed = (*WITHOUT_TORCH, "jax", "backends.neuron")
    assert not [name for name in imported_by("jax") if not name.startswith(allowed)]
