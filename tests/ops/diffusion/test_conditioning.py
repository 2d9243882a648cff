import pytest
import torch
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.diffusion import reference as diffusion
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves

embeddings, normalization, resnet = (
    pytest.importorskip(f"diffusers.models.{name}", reason="`make gpu-report` installs nothing")
    for name in ("embeddings", "normalization", "resnet")
)

BOTH = pytest.mark.parametrize("module", [bt, diffusion], ids=["kernel", "reference"])


def operands(block, temb):
    layers = (block.norm1, block.conv1, block.norm2, block.conv2)
    skip = block.conv_shortcut.parameters() if block.conv_shortcut else ()
    return *(t for layer in layers for t in layer.parameters()), block.time_emb_proj(block.nonlinearity(temb)), *skip


@BOTH
@pytest.mark.parametrize("out", [8, 12])
def test_the_block_is_diffusers(backend, module, out):
    block = resnet.ResnetBlock2D(in_channels=8, out_channels=out, temb_channels=6, groups=4)
    for parameter in block.to(backend.device).parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    x, temb = leaves((2, 8, 5, 7), (2, 6), device=backend.device)
    ours = module.resblock(x, *operands(block, temb), num_groups=4, eps=block.norm1.eps)
    assert_same_function(ours, block(x, temb), [x, temb, *block.parameters()])


def test_the_block_saves_only_its_inputs():
    block = resnet.ResnetBlock2D(in_channels=32, temb_channels=6)
    x, temb = leaves((1, 32, 5, 7), (1, 6))
    given, saved = (x, *operands(block, temb)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        bt.resblock(*given)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in given}


@BOTH
@pytest.mark.parametrize(("dim", "flip", "shift"), [(320, True, 0), (33, False, 1)])
@pytest.mark.parametrize("steps", [[0, 1, 499, 999], [0.25, 998.5]])
def test_the_embedding_is_diffusers(backend, module, dim, flip, shift, steps):
    steps = torch.tensor(steps, device=backend.device)
    theirs = embeddings.get_timestep_embedding(steps, dim, flip, shift)
    # Their float32 angles are rounded near 1000.
    assert_close(module.timestep_embedding(steps, dim, 10000.0, flip, shift).float(), theirs, rtol=0, atol=2e-4)
    assert bt.timestep_embedding(steps.half(), dim).dtype == torch.float32


@BOTH
def test_modulation_is_that_of_diffusers_adaptive_norm(backend, module):
    norm = normalization.AdaLayerNormContinuous(8, 6, elementwise_affine=False).to(backend.device)
    inputs = x, condition = leaves((2, 5, 8), (2, 6), device=backend.device)
    scale, shift = norm.linear(norm.silu(condition)).chunk(2, 1)
    assert_same_function(module.modulate(norm.norm(x), scale, shift), norm(x, condition), inputs)


def test_contract():
    assert_expected_inline(
        contract("modulate"),
        """\
brotensor::modulate(Tensor x, Tensor scale, Tensor shift) -> Tensor
x must be [B, L, D], got shape [3, 19]
scale must have shape [2, 19], got [3, 19]
scale must have shape [2, 19], got [2, 1, 19]
scale must be float32, float16 or bfloat16 beside float32 x, got int64
shift must have shape [19], got [18]""",
    )
    assert_expected_inline(
        contract("broadcast_mul"),
        """\
brotensor::broadcast_mul(Tensor x, Tensor gate) -> Tensor
x must be [B, L, D], got shape [3, 19]
gate must have shape [2, 19], got [3, 19]
gate must have shape [2, 19], got [2, 1, 19]
gate must be float32, float16 or bfloat16 beside float32 x, got int64""",
    )
    assert_expected_inline(
        contract("timestep_embedding"),
        """\
brotensor::timestep_embedding(Tensor timesteps, int dim, float max_period=10000., bool flip_sin_to_cos=True, float freq_shift=0.) -> Tensor
timesteps must be numbers, got bool
dim must not be negative, got -2
max_period must be finite and positive, got 0
freq_shift must be finite and less than the 5 frequencies, got 5""",
    )
    assert_expected_inline(
        contract("resblock"),
        """\
brotensor::resblock(Tensor x, Tensor gamma1, Tensor beta1, Tensor w1, Tensor? b1, Tensor gamma2, Tensor beta2, Tensor w2, Tensor? b2, Tensor? time_shift=None, Tensor? w_skip=None, Tensor? b_skip=None, int num_groups=32, float eps=1.0000000000000001e-05, Tensor? s1=None, Tensor? s2=None, Tensor? s_skip=None) -> Tensor
x must be [N, C, H, W], got shape [4, 3, 5]
gamma1 must have shape [4], got [6]
w1 must have shape [6, 4, 3, 3], got [6, 4, 1, 1]
w2 must be int8, got float32
b2 must have shape [8], got [6]
time_shift must broadcast to [N, middle], which is [2, 6], got shape [2, 8]
w_skip must be given to turn 4 channels into 8, got None
num_groups must divide 6, got 4
eps must be finite and at least 0, got -1.0""",
    )
