"""PyTorch's four GPU operators on a CPU, with the demands and habits that their source shows.

Three are held to their meta kernels. Like the real ones, a backward trusts `out` and the LSE.
"""

import contextlib
from math import inf

import torch
from torch.nn.functional import pad

aten = torch.ops.aten


def check_aligned(*tensors):
    for x in tensors:
        assert x.numel() and x.dtype == tensors[0].dtype and x.data_ptr() % 16 == 0
        assert x.stride(3) == 1 and all(size % 8 == 0 for size in (*x.stride()[:3], x.shape[3]))


def scores_of(q, k, scale, upper):
    """Tensors are (B, H, S, D) from here on."""
    scores = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    if upper is None:
        return scores
    assert upper >= 0, "a row without keys would get an LSE of 0"
    return scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(upper + 1), -inf)


def attend(q, k, v, scale, upper):
    scores = scores_of(q, k, scale, upper)
    values = v.float().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return (scores.softmax(3) @ values).to(q.dtype), scores.logsumexp(3)


def differentiate(dout, q, k, v, out, lse, scale, upper):
    weights, group = (scores_of(q, k, scale, upper) - lse).exp(), q.shape[1] // k.shape[1]
    dout, keys, values = dout.float(), *(x.float().repeat_interleave(group, 1) for x in (k, v))
    dscores = weights * (dout @ values.mT - (dout * out).sum(3, keepdim=True)) * scale
    dk, dv = (
        x.unflatten(1, (-1, group)).sum(2) for x in (dscores.mT @ q.float(), weights.mT @ dout)
    )
    return [x.to(q.dtype) for x in (dscores @ keys, dk, dv)]


def check_cudnn(q, k, v, causal):
    check_aligned(q, k, v)
    assert q.dtype in (torch.float16, torch.bfloat16) and max(q.shape[3], v.shape[3]) <= 192
    assert min(q.shape[2], k.shape[2]) > 1 and all(all(x.stride()) for x in (q, k, v))
    return 0 if causal else None


def cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    out, lse = attend(q, k, v, scale, check_cudnn(q, k, v, causal))
    if out.shape == q.shape:
        out = torch.empty_like(q).copy_(out)
    seed = torch.empty((), dtype=torch.int64)
    lse = lse[..., None] if with_lse else None
    return out, lse, None, None, q.shape[2], k.shape[2], seed, seed, None


def cudnn_backward(dout, q, k, v, out, lse, *rest, scale):
    *_, rows, keys, _, causal = rest
    assert (rows, keys) == (q.shape[2], k.shape[2]) and lse.shape == (*q.shape[:3], 1)
    # PyTorch keeps a plan for each layout of q, k and v, whatever that of these three.
    assert all(x.is_contiguous() for x in (dout.transpose(1, 2), out.transpose(1, 2), lse))
    check_aligned(dout, out, q)
    found = differentiate(dout, q, k, v, out, lse, scale, check_cudnn(q, k, v, causal))
    return tuple(torch.empty_like(x).copy_(dx) for x, dx in zip((q, k, v), found, strict=True))


def check_efficient(q, k, v, mask):
    check_aligned(q, k, v)
    assert q.shape[2] == k.shape[2] == v.shape[2]
    return (None, 0, k.shape[1] - q.shape[1])[mask]


def efficient_forward(q, k, v, *rest, scale):
    mask, with_lse = (*rest, False)[6:8]
    out, lse = attend(
        *(x.transpose(1, 2) for x in (q, k, v)), scale, check_efficient(q, k, v, mask)
    )
    lse = pad(lse, (0, -q.shape[1] % 32), value=inf) if with_lse else lse[..., :0]
    seed = torch.empty((), dtype=torch.int64)
    return out.transpose(1, 2).contiguous(), lse, seed, seed, q.shape[1], k.shape[1]


def efficient_backward(dout, q, k, v, bias, out, *rest, scale, num_splits_key=None):
    _, _, rows, _, lse, _, _, _, mask, _ = rest
    check_aligned(dout, out, q)
    assert out.is_contiguous() and lse.is_contiguous() and lse.data_ptr() % 16 == 0
    assert lse.shape[2] % 32 == 0 and (lse[..., rows:] == inf).all()
    tensors = (x.transpose(1, 2) for x in (dout, q, k, v, out))
    found = differentiate(*tensors, lse[..., :rows, None], scale, check_efficient(q, k, v, mask))
    return (*(x.transpose(1, 2).contiguous() for x in found), None)


OPERATORS = {
    "_scaled_dot_product_cudnn_attention": cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
    "_efficient_attention_forward": efficient_forward,
    "_efficient_attention_backward": efficient_backward,
}


@contextlib.contextmanager
def installed():
    """Gives a list of the calls made meanwhile, as (operator's name, results)."""
    calls = []

    def held_to_meta(name):
        def run(*arguments, **options):
            results = OPERATORS[name](*arguments, **options)
            calls.append((name, results))
            if name == "_efficient_attention_backward":  # its meta kernel has an older signature
                return results
            shapes = (x.to("meta") if torch.is_tensor(x) else x for x in arguments)
            expected = getattr(aten, name)(*shapes, **options)
            for found, model in list(zip(results, expected, strict=True))[: 2 + ("back" in name)]:
                assert found is None or (found.shape, found.dtype) == (model.shape, model.dtype)
            return results

        return run

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in OPERATORS:
            library.impl(name, held_to_meta(name), "CPU")
        yield calls
