"""`RotaryEmbedding`'s tables, however the module was made, moved, compiled or last used."""

import copy

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from dropin.test_rotary import ANGLES, turned
from flash_attn.layers.rotary import RotaryEmbedding

pytestmark = pytest.mark.sampled(4)

QKV = torch.randn(1, 20, 3, 2, 8, generator=torch.Generator().manual_seed(0))


def made(device=None, **options):
    with torch.device(device or "cpu"):
        return RotaryEmbedding(8, 100, **options)


def assert_rotates(module, angles=ANGLES):
    qkv = QKV.clone().requires_grad_()
    q = module(qkv * 1)[:, :, 0]
    assert_close(q, turned(QKV[:, :, 0], angles))
    assert_close(torch.autograd.grad(q, qkv, q)[0][:, :, 0], QKV[:, :, 0])


@pytest.fixture
def empty_is_nan():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


MOVES = {
    "from meta": lambda: made("meta").to_empty(device="cpu"),
    "as a child": lambda: torch.nn.Sequential(made("meta")).to_empty(device="cpu")[0],
    "through meta": lambda: made().to("meta").to_empty(device="cpu"),
    "emptied": lambda: made().to_empty(device="cpu"),
    "left on meta": lambda: made("meta"),
    "cast and back": lambda: made().bfloat16().float(),
    "copied": lambda: copy.deepcopy(made("meta")).half().to_empty(device="cpu").float(),
}


@pytest.mark.parametrize("move", MOVES)
def test_however_it_was_moved(move, empty_is_nan):
    module = MOVES[move]()
    module.load_state_dict({})
    assert_rotates(module)


def test_loaded_by_transformers(tmp_path, empty_is_nan):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.linear = torch.nn.Linear(1, 1)
            self.plain, self.xpos = RotaryEmbedding(8, 100), RotaryEmbedding(8, scale_base=16)
            self.post_init()

    config = transformers.PreTrainedConfig()
    Model(config).save_pretrained(tmp_path)
    model = Model.from_pretrained(tmp_path, config=config)
    assert_rotates(model.plain)
    assert_close(model.xpos.scale, made(scale_base=16).scale)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_own_frequencies_are_kept(device, empty_is_nan):
    module = made(device)
    module(QKV.clone())
    module.inv_freq = ANGLES[1] / 4
    assert_rotates(module, ANGLES / 4)
    assert_rotates(module.bfloat16().to_empty(device="cpu"), ANGLES / 4)
    module.reset_parameters()
    assert_rotates(module)


def test_a_new_base_is_used():
    module = RotaryEmbedding(8)
    module(QKV.clone())
    module.base = 100
    assert_rotates(module)


def compiled(module):
    return torch.compile(module, fullgraph=True, backend="aot_eager")


def use_fake(module):
    with FakeTensorMode(allow_non_fake_inputs=True):
        module(torch.empty(QKV.shape))


USES = {
    "inference": torch.inference_mode()(lambda module: module(QKV.clone())),
    "compiled inference": torch.inference_mode()(lambda module: compiled(module)(QKV.clone())),
    "fake": use_fake,
    "meta": lambda module: module(QKV.to("meta")),
    "functionalized": lambda module: torch.func.functionalize(module._update_cos_sin_cache)(
        20, QKV.device, QKV.dtype
    ),
    "bf16": lambda module: module(QKV.bfloat16()),
}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("use", USES)
def test_however_it_was_last_used(use, compiles):
    torch.compiler.reset()
    module = made().eval()
    USES[use](module)
    assert_rotates(compiled(module) if compiles else module)


def test_a_compiled_calls_tables_are_not_reused():
    torch.compiler.reset()
    module = made()
    compiled(module)(QKV.clone())
    module._cos_cached.zero_()  # as the next replay of a CUDA graph may
    assert_rotates(module)
    tables = module._cos_cached
    assert_rotates(module)
    assert module._cos_cached is tables


def test_xpos_scores_survive_growing_tables():
    def scores(qkv):
        return torch.einsum("bqhd,bkhd->bhqk", qkv[:, :, 0], qkv[:, :, 1])

    module = made(scale_base=16)
    steps = [module(QKV[:, i : i + 5].clone(), seqlen_offset=i) for i in range(0, 20, 5)]
    assert_close(scores(torch.cat(steps, 1)), scores(made(scale_base=16)(QKV.clone())))
