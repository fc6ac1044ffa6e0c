"""What `aten` leaves to the next backend, and calls without that, for it to run instead."""


def lacks(backend):
    features = {"softcap", "dropout", "segment_ids", "nonpositive_scale"}
    return features | {"num_splits", "tree_mask"} if backend == "aten" else set()


def lacks_patterns(backend):
    """Calls with chunks, a mask, or a latent, sparse or FP8 cache have no such stand-in."""
    if backend in ("tiled", "triton"):
        return set()
    if backend in ("sm90", "sm80", "hip"):
        return {"inference"} if backend == "sm90" else {"inference", "fp8_queries"}
    return {"attention_chunk", "mask", "inference", "fp8_cache", "fp8_queries"}


def lacks_latent(backend):
    """Latent caches, qv and chosen keys, at the sizes of the models that have them."""
    return set() if backend in ("sm90", "triton", "tiled") else {"latent"}


def fitted(case, backend):
    if not lacks(backend):
        return case
    scale = case.scale if case.scale and case.scale > 0 else None
    return case.but(softcap=0.0, dropout_p=0.0, segments=None, scale=scale, num_splits=0)


def fitted_options(options, backend):
    """Those of a cache call."""
    if not lacks(backend):
        return options
    kept = {name: x for name, x in options.items() if name not in ("softcap", "num_splits")}
    if kept.get("softmax_scale", 1) <= 0:
        del kept["softmax_scale"]
    return kept
