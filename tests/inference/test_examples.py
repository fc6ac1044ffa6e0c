"""The examples of latent and FP8 caches."""

import runpy
from pathlib import Path

from flash_attn.backends import selection


def main_of(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["main"]


def test_the_latent_cache_gives_the_logits_of_transformers():
    with selection.record() as runs:
        assert main_of("deepseek_latent.py")(["--device", "cpu"]) < 1e-4
    assert len(runs) == 2 * 13


def test_fp8_changes_the_perplexity_but_little():
    options = "--model HuggingFaceTB/SmolLM2-135M-Instruct --length 48 --windows 1 --device cpu"
    exact, *rounded = main_of("perplexity.py")(options.split()).values()
    assert all(0 < abs(each / exact - 1) < 0.1 for each in rounded)
