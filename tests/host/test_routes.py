"""Which kernels the NVIDIA router gives a call, from the table of a full build."""

import pytest

from build_tools import decode_kernels, short_kernels, sm80_kernels, sm90_kernels

from .programs import CSRC, build, output


@pytest.fixture(scope="module")
def route(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("routes"), []
    for kernel in (*decode_kernels.KERNELS, *sm90_kernels.KERNELS, *sm80_kernels.KERNELS):
        shared_bytes = (160 if kernel.variant.endswith("roomy") else 96) << 10
        tile = f".tile_rows = {64 if kernel.family == 'decode' else 128}, .block_columns = 128"
        rows.append(f"{{{kernel.row()}, {{{tile}, .shared_bytes = {shared_bytes}}}}},\n")
    for kernel in short_kernels.KERNELS:
        side = int(kernel.tile.partition("_")[0])
        height = min(side, 64)
        tile = f".tile_rows = {height}, .block_columns = {side}, .threads = {2 * height}"
        is_roomy = kernel.is_backward and side * kernel.head_dim >= 64 * 128
        shared_bytes = (160 if is_roomy else 96) << 10
        rows.append(f"{{{kernel.row()}, {{{tile}, .shared_bytes = {shared_bytes}}}}},\n")
    (folder / "rows.h").write_text("".join(rows))
    program = build(
        "routes", folder, *(CSRC / f"cuda/host/{x}.cpp" for x in ("router", "short_route"))
    )
    return lambda call: output(program, *call.split()).replace("_bf16", "")


# By default a call is 1024 by 1024, with 32 heads on 8 of size 128.
ROUTES = {
    "sm90": "forward_d128_plain",
    "sm90 queries=0": "",
    "sm90 head_dim=72": "forward_d80_plain",
    "sm90 head_dim=192 value_dim=128": "forward_d192v128_plain",
    "sm90 head_dim=128 value_dim=136": "forward_d160_plain",
    "sm90 softcap=30": "forward_d128_softcap",
    "sm90 alibi=1": "forward_d128_alibi",
    "sm90 alibi=1 softcap=30": "forward_d128_general",
    "sm90 mask=1": "forward_d128_pattern",
    "sm90 mask=1 queries=1 keys=65536": "split_d128_pattern",
    "sm90 mask=1 queries=16384 keys=16384 heads=16": "forward_d128_pattern",
    "sm90 mask=1 queries=16384 keys=16384 heads=8": "split_d128_pattern",
    "sm90 mask=1 dropout=1": "forward_d128_general",
    "sm90 chunk=64 queries=1": "decode_d128_masked",
    "sm90 chunk=64 page=16": "split_d128_pattern",
    "sm90 head_dim=32": "forward_d32_plain",
    "sm90 queries=2048 keys=2048 heads=8 kv_heads=2 causal=1": "forward_d128_plain",
    "sm90 backward=1 keys=4096 head_dim=80": "dqkv_d96_plain",
    "sm90 backward=1 keys=4096 head_dim=160": "dq_d160_plain dkv_d160_plain",
    "sm90 backward=1 alibi=1": "dqkv_d128_alibi",
    "sm90 scale=0": "forward_d128_general",
    "sm90 segments=1": "forward_d128_plain",
    "sm90 segments=1 head_dim=64": "forward_d64_segments",
    "sm90 queries=16": "decode_d128",
    "sm90 queries=16 keys=65536": "split_d128_plain",
    "sm90 queries=4 keys=65536": "decode_d128",
    "sm90 queries=16 keys=65536 bias=1": "decode_d128_masked",
    "sm90 queries=17 keys=4096": "split_d128_plain",
    "sm90 queries=1 keys=255": "decode_d128",
    "sm90 queries=16 keys=16 heads=8": "forward_d128_plain",
    "sm90 queries=1 keys=16 used=1": "decode_d128",
    "sm90 queries=1 bias=1": "decode_d128_masked",
    "sm90 queries=4 tree=1": "decode_d128_masked",
    "sm90 queries=64 tree=1": "split_d128_plain",
    "sm90 queries=1 keys=65536 dropout=1": "split_d128_general",
    "sm90 queries=1 packed=1 packed_keys=1": "decode_d128",
    "sm90 queries=1 head_dim=192 value_dim=128": "decode_d192v128",
    "sm90 queries=256 keys=65536 heads=8": "split_d128_plain",
    "sm90 batch=162 queries=52 keys=810 heads=12 kv_heads=6": "forward_d128_plain",
    "sm90 batch=162 queries=6 keys=810 heads=80 kv_heads=4": "split_d128_plain",
    "sm90 batch=184 queries=43 keys=2410 heads=24 kv_heads=24 head_dim=48": "forward_d64_plain",
    "sm90 backward=1 batch=16 head_dim=64 causal=1": "dq_d64_plain dkv_d64_plain",
    "sm90 backward=1 queries=2100 keys=2100 head_dim=96 causal=1": "dq_d96_plain dkv_d96_plain",
    "sm90 backward=1 queries=2048 keys=2048 heads=8 causal=1": "dqkv_d128_plain",
    "sm90 backward=1 queries=651 keys=651 head_dim=80": "dqkv_d96_plain",
    "sm90 batch=89 queries=270 keys=270 heads=16 kv_heads=1": "forward_d128_plain",
    "sm90 batch=16 queries=16384 keys=16384 packed=1 packed_keys=1": "forward_d128_plain",
    "sm90 batch=16 queries=2048 keys=65536 packed=1 packed_keys=1": "split_d128_plain",
    "sm90 batch=512 queries=512 keys=20000 packed=1 packed_keys=1 head_dim=32": (
        "forward_d32_short64_plain forward_d64_medium128_plain split_d64_plain"
    ),
    "sm90 queries=131072 keys=131072": "forward_d128_plain",
    "sm90 queries=131073 keys=131073": "split_d128_plain",
    "sm90 batch=64 queries=200000 keys=200000 packed=1 packed_keys=1": (
        "forward_d128_plain split_d128_plain"
    ),
    "sm90 page=1": "split_d128_plain",
    "sm90 page=16 softcap=30": "split_d128_general",
    "sm90 page=16 packed=1 batch=1024": "split_d128_plain",
    "sm90 page=16 leftpad=1": "split_d128_plain",
    "sm90 page=16 unaligned=1": "split_d128_general",
    "sm90 page=16 queries=1 unaligned=1": "decode_d128_masked",
    "sm90 unaligned=1": "heads must lie on multiples of 16 bytes",
    "sm90 splits=2": "split_d128_plain",
    "sm90 splits=2 queries=1": "split_d128_plain",
    "sm90 backward=1": "dq_d128_plain dkv_d128_plain",
    "sm90 backward=1 keys=1025": "dqkv_d128_plain",
    "sm90 backward=1 keys=4096 deterministic=1": "dq_d128_plain dkv_d128_plain",
    "sm90 backward=1 keys=4096 head_dim=256": "dq_d256_plain dkv_d256_plain",
    "sm90 backward=1 head_dim=264": "dq_d512_plain dk_d512_plain dv_d512_plain",
    "sm90 backward=1 head_dim=64 value_dim=512": "dq_d512_plain dk_d512_plain dv_d512_plain",
    "sm90 backward=1 bias=1": "dqkv_d128_general",
    "sm90 backward=1 bias=1 dbias=1": "dqkv_d128_general",
    "sm80": "forward_d128_plain_roomy",
    "sm80 shared=99": "forward_d128_plain_compact",
    "sm80 page=1": "forward_d128_general_roomy",
    "sm80 page=16 queries=127": "decode_d128",
    "sm80 page=16 packed=1 batch=64": "forward_d128_general_roomy decode_d128",
    "sm80 page=16 leftpad=1": "decode_d128",
    "sm80 splits=2 dropout=1": "forward_d128_general_roomy",
    "sm80 queries=131073 keys=131073": "forward_d128_general_roomy",
    "sm80 queries=1": "decode_d128",
    "sm80 backward=1": "dqkv_d128_plain_roomy",
    "sm80 backward=1 deterministic=1": "dq_d128_plain_roomy dqkv_d128_plain_roomy",
    "decode page=16": "decode_d128",
    "sm90 kv_type=4 page=16 queries=8 keys=65536": "decode_e4m3_d128",
    "sm90 kv_type=4 page=16 queries=9 keys=65536": "split_e4m3_d128_plain",
    "sm90 kv_type=4 page=16 queries=4 keys=65536 head_dim=256": "decode_e4m3_d256",
    "sm90 kv_type=4 batch=4096 queries=1 keys=64 head_dim=192": "decode_e4m3_d256",
    "sm90 kv_type=4 page=16 packed=1 batch=64": "split_e4m3_d128_plain",
    "sm90 fp8=1 batch=8 head_dim=80": "forward_e4m3_e4m3_d128_plain",
    "sm90 fp8=1 queries=200000 keys=200000": "forward_e4m3_e4m3_d128_plain",
    "sm90 fp8=1 page=16 queries=1": "split_e4m3_e4m3_d128_plain",
    "sm80 kv_type=4 head_dim=96": "forward_e4m3_d128_general_compact",
    "sm80 kv_type=4 queries=1 bias=1": "decode_e4m3_d128_masked",
    "sm80 kv_type=4 page=16 packed=1 batch=64": (
        "forward_e4m3_d128_general_compact decode_e4m3_d128"
    ),
}


@pytest.mark.parametrize("call", ROUTES)
def test_route(route, call):
    assert route(call) == ROUTES[call]


SWIN = "sm90 batch=512 queries=49 keys=49 heads=4 kv_heads=4 head_dim=32 bias=1"
VIT = "batch=256 queries=197 keys=197 heads=12 kv_heads=12 head_dim=64"
PACKED = "batch=1000 packed=1 packed_keys=1 head_dim=64"
SHORT_ROUTES = {
    "sm90 batch=4096 queries=16 keys=16": "forward_d128_short16_general",
    "sm80 batch=4096 queries=16 keys=17 backward=1": "dqkv_d128_short32_general",
    "sm90 batch=4096 queries=64 keys=64 head_dim=40": "forward_d64_short64_plain",
    "sm90 batch=4096 queries=64 keys=64 dropout=1": "forward_d128_short64_general",
    "sm90 batch=4096 queries=128 keys=129 kv_heads=32": "forward_d128_plain",
    "sm90 batch=4096 queries=64 keys=64 kv_heads=32 segments=1": "forward_d128_plain",
    "sm90 batch=4096 queries=64 keys=64 kv_heads=32 head_dim=192": "forward_d192_plain",
    "sm90 batch=4096 queries=1 keys=64 page=16": "decode_d128",
    "sm90 batch=4096 queries=1 keys=64 unaligned=1": "decode_d128_masked",
    "decode batch=4096 queries=1 keys=64": "decode_d128",
    "sm80 batch=4096 queries=64 keys=64 backward=1 shared=99": "dqkv_d128_plain_compact",
    "sm90 batch=3 queries=16 keys=16 heads=8": "forward_d128_plain",
    "sm90 batch=4 queries=16 keys=16 heads=8": "forward_d128_short16_general",
    f"sm90 {VIT}": "forward_d64_medium208_plain",
    f"sm90 {VIT} backward=1": "dqkv_d64_medium256_plain",
    f"sm90 {VIT} keys=209": "forward_d64_plain",
    f"sm90 {VIT} batch=8": "forward_d64_plain",
    f"sm90 {VIT} head_dim=72": "forward_d80_plain",
    f"sm90 {VIT} head_dim=32 backward=1": "dqkv_d32_plain",
    f"sm90 {VIT} dropout=1": "forward_d64_general",
    f"sm80 {VIT}": "forward_d64_plain_compact",
    # Only a forward can cut a slice's rows into parts.
    f"sm90 {VIT} batch=2 queries=4096 keys=77": "forward_d64_medium96_plain",
    f"sm90 {VIT} batch=2 queries=4096 keys=77 backward=1": "dq_d64_plain dkv_d64_plain",
    # Few slices of many rows need the warps of a larger tile.
    "sm90 batch=40 queries=1024 keys=16 head_dim=32 backward=1": "dqkv_d32_short64_plain",
    # Offsets within a slice would not fit 32 bits.
    "sm90 batch=4096 queries=64 keys=64 kv_heads=32 row_stride=67108864": "forward_d128_plain",
    SWIN: "forward_d32_short64_general",
    f"{SWIN} backward=1 dbias=1 deterministic=1": "dqkv_d32_short64_general",
    f"sm90 {PACKED} queries=4000 keys=4000": (
        "forward_d64_short16_general forward_d64_short64_plain forward_d64_plain"
    ),
    f"sm80 {PACKED} queries=20000 keys=20000 backward=1": (
        "dqkv_d64_short32_general dqkv_d64_short64_plain dq_d64_plain_roomy dqkv_d64_plain_roomy"
    ),
    f"sm90 {PACKED} batch=100000 queries=400000 keys=400000": (
        "forward_d64_short16_general forward_d64_short64_plain forward_d64_plain split_d64_plain"
    ),
    f"sm90 {PACKED} queries=65000 keys=65000 kv_heads=32": "forward_d64_plain",
}


@pytest.mark.parametrize("call", SHORT_ROUTES)
def test_route_of_short_sequences(route, call):
    assert route(call) == SHORT_ROUTES[call]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("sm90 head_dim=520", "head sizes 520 and 520"),
        ("sm90 head_dim=264 softcap=1", "head sizes 264 and 264, softcap"),
        ("sm90 kv_type=0", "bfloat16 queries, float16 keys"),
        ("sm80 tree=1 dropout=1", "dropout, tree_mask"),
        ("sm90 backward=1 kv_type=2", "float32 keys"),
    ],
)
def test_a_call_without_a_kernel_is_refused_by_name(route, call, cause):
    assert route(call).startswith(f"no {call[:4]} kernel") and cause in route(call)
