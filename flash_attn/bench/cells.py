"""The cells that have names, and those that `--shape` describes. Internal, and free of torch."""

from __future__ import annotations

import csv
import json
import random
from dataclasses import replace
from importlib import resources

from flash_attn.bench.cell import SERVE, WIDE, Cell
from flash_attn.bench.random_cells import log_uniform

EXTRAS = ("dropout", "bias", "deterministic", "decode", "paged", "kv8")
RECORDED_PEERS = ("cudnn", "fa2", "fa3", "fa4")

# FA3's TFLOP/s under sustained load, on the card that gave h100_peers.csv.
SUSTAINED_FA3 = {
    ("d128-full-16k", "fwd"): 676.0,
    ("llama-gqa-8k", "fwd"): 641.0,
    ("llama-gqa-8k", "bwd"): 536.0,
}

QUICK_NAMES = (
    "d64-full-1k",
    "d128-causal-4k",
    "d256-causal-1k",
    "packed-short-32k",
    "decode-b16-8k",
)

# Models whose lengths fill no whole tile. All are dense, and square if causal, so that cuDNN and
# FA2 both run them. The columns are batch, queries, keys, heads, key heads, head size and causal.
AWKWARD_SHAPES = {
    "clip-577": (64, 577, 577, 16, 16, 64, False),
    "siglip-729": (32, 729, 729, 16, 16, 72, False),
    "whisper-1500": (12, 1500, 1500, 20, 20, 64, False),
    "sdxl-cross-77": (8, 4096, 77, 10, 10, 64, False),
    "wan-32760": (1, 32760, 32760, 12, 12, 128, False),
    "smollm-2047": (24, 2047, 2047, 9, 3, 64, True),
    "falcon-1999": (3, 1999, 1999, 71, 1, 64, True),
    "qwen7b-5003": (3, 5003, 5003, 28, 4, 128, True),
    "qwen14b-1100": (7, 1100, 1100, 40, 8, 128, True),
    "gemma-3001": (5, 3001, 3001, 8, 1, 256, True),
}

# The survey's cells with uneven keys: the shortest, the longest, and the seed that draws them.
RAGGED_KEYS = {"serve-ragged": (100, 16384, 1), "model-padding-512": (128, 512, 2)}
MIXED_QUERIES = {"serve-mixed-2k": (2048,) + (1,) * 63, "serve-mixed-512": (1,) * 127 + (512,)}


def gpu_cells() -> list[Cell]:
    """The recorded cells, segmented documents, an uneven decode, the survey, awkward shapes."""
    recorded = recorded_cells()
    segmented = [
        replace(cell, name="segment-docs-32k", extra="segments", recorded_us={})
        for cell in recorded
        if cell.name == "packed-docs-32k"
    ]
    skewed = Cell("paged16-skewed", False, 64, 1, 131072, 32, 8, 128, extra="paged")
    skewed = replace(skewed, cache_lengths=(131072,) + (1024,) * 63)
    return [*recorded, *segmented, skewed, *survey_cells(), *sparse_cells(), *awkward_cells()]


def sparse_cells() -> list[Cell]:
    """DeepSeek-V3.2's, whose tokens choose 2048 keys of 32k."""
    prefill = Cell("wide-sparse-prefill", False, 1, 4096, 32768, 128, 1, 576, extra="paged")
    prefill = replace(
        prefill, head_dim_v=512, page_size=64, latent=True, chosen=2048, family="wide-sparse"
    )
    return [prefill, replace(prefill, name="wide-sparse-decode", batch=128, seqlen_q=1)]


def awkward_cells() -> list[Cell]:
    return [
        Cell(f"awkward-{name}", group == "bwd", *shape, family=f"awkward-{group}")
        for name, shape in AWKWARD_SHAPES.items()
        for group in ("fwd", "bwd")
    ]


def recorded_cells() -> list[Cell]:
    packed_lengths = json.loads(_read("packed_lengths.json"))
    return [
        replace(
            _cell_of(row),
            lengths=tuple(packed_lengths.get(row["cell"], ())),
            recorded_us={
                peer: float(row[f"{peer}_us"]) for peer in RECORDED_PEERS if row[f"{peer}_us"]
            },
        )
        for row in table("h100_peers.csv")
    ]


def survey_cells() -> list[Cell]:
    """What serving engines and models call."""
    return [_survey_cell(row) for row in table("h100_survey.csv")]


def _survey_cell(row: dict[str, str]) -> Cell:
    cell = replace(
        _cell_of(row),
        head_dim_v=int(row["head_dim_v"]),
        family="model",
        query_lengths=MIXED_QUERIES.get(row["cell"], ()),
        surveyed_us={row["best_peer"]: float(row["best_us"])} if row["best_peer"] else {},
    )
    if cell.name in RAGGED_KEYS:
        shortest, longest, seed = RAGGED_KEYS[cell.name]
        draws = random.Random(seed)
        lengths = (log_uniform(draws, shortest, longest) for _ in range(cell.batch))
        cell = replace(cell, cache_lengths=tuple(lengths))
    if cell.mask_rule:
        return replace(cell, family="mask")
    if cell.extra in ("mla", "kv8", "fp8"):
        fp8 = {"kv8": "kv", "fp8": "qkv"}.get(cell.extra, "")
        cell = replace(cell, extra="", fp8=fp8, latent=cell.extra == "mla")
    if row["page"]:
        cell = replace(cell, family=SERVE, extra="paged", page_size=int(row["page"]))
    for family in WIDE:
        if cell.name.startswith(family):
            return replace(cell, family=family)
    return replace(cell, family="model-fp32", dtype="float32") if cell.extra == "fp32" else cell


def table(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(_read(name).splitlines()))


def _read(name: str) -> str:
    return (resources.files("flash_attn.bench") / name).read_text()


def _cell_of(row: dict[str, str]) -> Cell:
    return Cell(
        name=row["cell"],
        backward=row["pass"] == "bwd",
        batch=int(row["batch"]),
        seqlen_q=int(row["seqlen_q"]),
        seqlen_k=int(row["seqlen_k"]),
        heads=int(row["heads"]),
        kv_heads=int(row["kv_heads"]),
        head_dim=int(row["head_dim"]),
        causal=row["causal"] == "1",
        window_left=int(row["window_left"]),
        extra=row["extra"],
    )


def cpu_cells(quick: bool) -> list[Cell]:
    """Smaller fp32 cells, since one standard cell would take a CPU minutes."""
    base = Cell("full-1k", False, 1, 1024, 1024, 8, 8, 64, dtype="float32")
    shapes = [
        base,
        replace(base, name="causal-gqa-1k", causal=True, kv_heads=2),
        replace(base, name="window-128-of-1k", causal=True, window_left=127),
        replace(base, name="packed-1k", extra="packed", lengths=(400, 37, 331, 256)),
    ]
    if not quick:
        long = replace(base, name="full-4k", seqlen_q=4096, seqlen_k=4096)
        shapes += [long, replace(long, name="causal-4k", causal=True)]
    decode = replace(base, name="decode-b4-4k", batch=4, seqlen_q=1, seqlen_k=4096, extra="decode")
    return [replace(cell, backward=back) for cell in shapes for back in (False, True)] + [decode]


def small_calls(dtype: str) -> list[Cell]:
    """Calls so small that the host, not the device, sets their pace. The dense one comes first."""
    dense = Cell("small-call", False, 1, 128, 128, 4, 4, 64, dtype=dtype)
    cached = replace(dense, seqlen_q=1, cache_lengths=(100,))
    return [
        dense,
        replace(dense, name="small-packed-call", extra="packed", lengths=(48, 80)),
        replace(cached, name="small-cache-call", extra="decode"),
        replace(cached, name="small-append-call", extra="append"),
        replace(dense, name="small-call-with-gradients", trains=True),
        replace(dense, name="small-forward-and-backward", backward=True, whole_step=True),
    ]


def parse_shape(text: str, dtype: str) -> list[Cell]:
    """The cells of a description such as `batch=2,seqlen=4096,heads=16,head_dim=128,causal`."""
    numeric = (
        "batch",
        "seqlen",
        "seqlen_k",
        "heads",
        "kv_heads",
        "head_dim",
        "window_left",
        "page",
    )
    sizes: dict[str, int] = {}
    words: list[str] = []
    for item in text.split(","):
        key, has_value, value = item.strip().partition("=")
        least = 0 if key == "window_left" else 1
        if not has_value and key in ("causal", *EXTRAS):
            words.append(key)
        elif key not in numeric:
            known = ", ".join([f"{name}=N" for name in numeric] + ["causal", *EXTRAS])
            raise ValueError(f"--shape has {item!r}, but takes only {known}")
        elif not value.isdecimal() or int(value) < least:
            raise ValueError(f"--shape has {item!r}, but {key} needs an integer from {least} up")
        else:
            sizes[key] = int(value)

    if missing := [key for key in ("seqlen", "heads", "head_dim") if key not in sizes]:
        raise ValueError(f"--shape {text!r} lacks {', '.join(missing)}")
    extras = [word for word in words if word != "causal"]
    if len(extras) > 1:
        raise ValueError(f"--shape takes one of {', '.join(EXTRAS)}, not {' and '.join(extras)}")
    cell = Cell(
        name=text,
        backward=False,
        batch=sizes.get("batch", 1),
        seqlen_q=sizes["seqlen"],
        seqlen_k=sizes.get("seqlen_k", sizes["seqlen"]),
        heads=sizes["heads"],
        kv_heads=sizes.get("kv_heads", sizes["heads"]),
        head_dim=sizes["head_dim"],
        causal="causal" in words,
        window_left=sizes.get("window_left", -1),
        extra=extras[0] if extras else "",
        dtype=dtype,
    )
    if cell.heads % cell.kv_heads:
        raise ValueError(f"--shape has {cell.heads} heads, no multiple of {cell.kv_heads} kv_heads")
    if cell.extra == "kv8":
        page_size = sizes.get("page", cell.page_size)
        cell = replace(cell, extra="paged", page_size=page_size, fp8="kv", family="kv8")
    elif "page" in sizes:
        if cell.extra not in ("", "paged"):
            raise ValueError(f"--shape has a page size, so it cannot be {cell.extra}")
        cell = replace(cell, extra="paged", page_size=sizes["page"], family=SERVE)
    return [cell] if cell.decodes else [cell, replace(cell, backward=True)]
