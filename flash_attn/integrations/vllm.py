"""vLLM's plugin: `--attention-backend CUSTOM` runs attention here. docs/vllm.md is its reference.

vLLM calls `register` in each of its processes, whichever backend it is to use. So this module
imports nothing of vLLM's but its registry, and the backend loads only once it is chosen.
"""

from __future__ import annotations

import logging

BACKEND = "flash_attn.integrations._vllm_backend.Backend"


def register() -> None:
    """Takes vLLM's `CUSTOM` backend if that is free. Without vLLM's registry it does nothing."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # vLLM lets a plugin's error end its start-up
        return
    # A name of our own would not unpickle in vLLM's spawned processes, which load plugins later.
    custom = AttentionBackendEnum.CUSTOM
    if not custom.is_overridden():
        register_backend(custom, BACKEND)
    elif custom.get_path() != BACKEND:
        logging.getLogger(__name__).warning(
            "vLLM's CUSTOM attention backend stays %s. For flash_attn's, leave the other plugin "
            "out of VLLM_PLUGINS.",
            custom.get_path(),
        )
