"""The sweep tool: real variants are compiled and loaded, and emulated ones are raced."""

import json

import pytest
from cuda_emulator import EmulatedBackend, emulated_sm80

from build_tools import sass
from flash_attn.bench import timing
from tools.sweep import MANIFEST, race, variants
from tools.sweep.__main__ import main

PATCH = """--- /dev/null
+++ b/csrc/cuda/broken.cpp
@@ -0,0 +1 @@
+#error a patched variant
"""


@pytest.mark.slow
def test_each_variant_is_a_module_of_its_own(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.9")
    (tmp_path / "broken.patch").write_text(PATCH)
    command = f"build {tmp_path} sm80 forward_bf16_d64_plain --pass forward"
    assert (
        main(f"{command} --set block_columns=32,1024 --patch {tmp_path}/broken.patch".split()) == 0
    )
    output = "".join(capfd.readouterr())
    assert "the tiling is too large" in output and "a patched variant" in output

    entries = json.loads((tmp_path / MANIFEST).read_text())["variants"]
    assert [entry.get("fault") for entry in entries] == [None, None] + ["does not compile"] * 2
    paths = [tmp_path / entry["module"] for entry in entries[:2]]
    shipped, narrow = (race.load("sm80", path) for path in paths)
    assert shipped.module.forward is not narrow.module.forward

    def products(path):
        (kernel,) = (k for k in sass.read_kernels(path) if "forward_kernel" in k.name)
        return sum(instruction.opcode == "HMMA" for instruction in kernel.instructions)

    assert products(paths[0]) == 4 * products(paths[1])


class Slow(EmulatedBackend):
    def forward(self, *call):
        for _ in range(8):
            super().forward(*call)


class Wrong(EmulatedBackend):
    def forward(self, q, k, v, problem, out, lse):
        super().forward(q, k, v, problem, out, lse)
        out.mul_(1.1)


def test_right_variants_are_ranked_and_wrong_ones_named(tmp_path, monkeypatch, capsys):
    backends = {"shipped": EmulatedBackend, "slow": Slow, "wrong": Wrong}
    entries = [{"name": name, "module": name} for name in backends]
    (tmp_path / MANIFEST).write_text(json.dumps({"backend": "sm80", "variants": entries}))
    monkeypatch.setattr(race, "load", lambda _, path: backends[path.name]())
    monkeypatch.setattr(timing, "BURST_US", 1)
    shape = "batch=1,seqlen=128,heads=1,head_dim=64"
    with emulated_sm80():
        assert main(f"time {tmp_path} --shape {shape} --pass fwd --device cpu".split()) == 1
    cell, ranking = capsys.readouterr().out.split("lowest:\n")
    assert "failed  wrong" in cell
    assert [line.split()[-1] for line in ranking.splitlines()] == ["shipped", "slow"]


def test_settings_are_combined():
    names = [v.name for v in variants.listed("dq", ["stages=1,2", "warps=4,8"], [])]
    assert len(names) == 5 and names[0] == "shipped" and "stages=2,warps=4" in names


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("build x sm80 d64 --set stages=2", "go together"),
        ("build x sm80 d64 --pass dq --set stages", "takes the form"),
        ("build x sm80 d64 --patch missing.patch", "missing.patch"),
        ("time x", "no cell was chosen"),
        ("time missing d64", "missing/sweep.json"),
    ],
)
def test_bad_arguments_are_named(capsys, command, message):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
