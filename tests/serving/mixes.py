"""Seeded batches as an engine's scheduler mixes them."""

import random

import torch

from .calls import CACHE_LAYOUTS, Scenario

# Successive seeds go through each of these in turn, so that a few of them reach all.
GROUPS = (7, 1, 3, 16, 71, 4, 8, 2)
PAGE_SIZES = (16, 1, 5, 64, 256, None, 16)
HEAD_SIZES = ((64, 64), (128, 128), (100, 100), (96, 96), (192, 128), (256, 256))


def lengths_and_queries(rng, small, group=1):
    """At least one prompt chunk, single token and draft, in any order."""
    chunk, prefix, draft = (70, 200, 8) if small else (600, 2500, 64)
    chunk = min(chunk, 10000 // group)  # or the oracle's scores would take gigabytes
    kinds = {
        "chunk": lambda: (rng.choice((0, rng.randint(1, prefix // 2))), rng.randint(65, chunk)),
        "token": lambda: (rng.randint(0, prefix), 1),
        "draft": lambda: (rng.randint(0, prefix), rng.randint(2, draft)),
        "idle": lambda: (rng.choice((0, rng.randint(1, 99))), 0),
    }
    more = rng.choices([*kinds], (0 if small else 1, 4, 2, 2), k=2 if small else 5)
    sequences = [kinds[kind]() for kind in ("chunk", "token", "draft", *more)]
    rng.shuffle(sequences)
    return zip(*sequences, strict=True)


def draw(seed, small):
    rng = random.Random(seed)

    def in_turn(values):
        return values[seed % len(values)]

    def sometimes():
        return rng.random() < 0.3

    group, (head_dim, value_dim) = in_turn(GROUPS), in_turn(HEAD_SIZES)
    lengths, queries = lengths_and_queries(rng, small, group)
    kv_heads = 1 if small or group > 8 else rng.randint(1, 3)
    appends = rng.random() < 0.6
    rotary_dim = rng.choice((0, 32, head_dim)) if appends else 0
    options = {"causal": rng.random() < 0.85}
    if sometimes():
        options["window_size"] = (rng.randint(0, max(lengths)), rng.choice((-1, 0, 5)))
    if sometimes():
        options["softcap"] = 4.0
    if sometimes():
        options["num_splits"] = rng.choice((1, 3, 128))
    if rotary_dim:
        options["rotary_interleaved"] = rng.random() < 0.5
    return Scenario(
        f"{seed}-group{group}-d{head_dim}-page{in_turn(PAGE_SIZES)}",
        lengths,
        queries,
        appended=1 if appends else None,
        heads=group * kv_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        dtype=torch.float16 if seed % 4 == 3 else None,
        page_size=in_turn(PAGE_SIZES),
        shuffled_rows=rng.random() < 0.5,
        leftpad=tuple(rng.randint(0, length) for length in lengths) if sometimes() else None,
        rotary_dim=rotary_dim,
        alibi=sometimes(),
        sink=sometimes(),
        options=options,
        spare_rows=(rng.randint(0, 2), rng.randint(0, 70)) if sometimes() else (0, 0),
        positions=rotary_dim > 0 and rng.random() < 0.5,
        cache_layout=in_turn(CACHE_LAYOUTS),
    )
