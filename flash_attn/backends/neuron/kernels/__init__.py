"""The NKI kernels: FlashAttention-2's algorithm (Dao, 2023) on a NeuronCore. Internal.

A unit is one KV head of one batch entry, and its members are the query heads that share it. Every
tensor starts with (units) or (units, members), and a name ending in `_t` has channels before rows.
Units run in a loop on the device; everything inside one is unrolled when the kernel is traced.
Only instructions common to Trainium 1 and 2 are used.
"""
