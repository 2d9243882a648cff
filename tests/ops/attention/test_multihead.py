import pytest
import torch
from torch.testing import assert_close
from transformers import SamModel, SamVisionConfig, T5Config
from transformers.models.sam.modeling_sam import SamVisionAttention, SamVisionLayer
from transformers.models.t5.modeling_t5 import T5Attention

import brotensor_torch as bt
from brotensor_torch._ops.attention import reference as multihead
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import leaves, with_gradients

HEAD_SIZES = pytest.mark.parametrize("size", [40, 64, 80, 128, 160, 256])
# The kernels, and the reference that the table holds them to.
BOTH = pytest.mark.parametrize("ours", [bt, multihead], ids=["op", "reference"])


def assert_same_function(ours, theirs, inputs):
    for a, b in zip(with_gradients(ours, inputs), with_gradients(theirs, inputs), strict=True):
        assert_close(a, b, rtol=0, atol=2e-5 * max(1, b.abs().max().item()))


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return module.eval()


@BOTH
@HEAD_SIZES
def test_mha_is_torchs(ours, size):
    module, (x,) = randomised(torch.nn.MultiheadAttention(2 * size, 2, batch_first=True)), leaves((2, 19, 2 * size))
    keep = torch.arange(19) < torch.tensor([[19], [11]])
    biases = dict(zip(("bq", "bk", "bv", "bo"), (*module.in_proj_bias.chunk(3), module.out_proj.bias), strict=True))
    out = ours.mha(x, *module.in_proj_weight.chunk(3), module.out_proj.weight, 2, **biases, key_mask=keep)
    assert_same_function(out, module(x, x, x, ~keep)[0], [x, *module.parameters()])


@BOTH
def test_cross_attention_and_its_map_are_torchs(ours):
    module = randomised(torch.nn.MultiheadAttention(24, 3, bias=False, kdim=10, vdim=10, batch_first=True))
    x, context, bias = leaves((2, 19, 24), (2, 7, 10), (19, 7))
    weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight, module.out_proj.weight
    inputs = [x, context, *weights]
    assert_same_function(ours.cross_attention(*inputs, 3), module(x, context, context)[0], inputs)
    pairs = ours.cross_attention_with_map(*inputs, 3, bias=bias), module(x, context, context, attn_mask=bias)
    assert_same_function(*(torch.cat(pair, 2) for pair in pairs), [*inputs, bias])


def test_one_head_may_be_wider_than_the_fused_kernels_take():
    module, (x,) = randomised(torch.nn.MultiheadAttention(584, 1, bias=False, batch_first=True)), leaves((1, 9, 584))
    out = bt.attention(x, *module.in_proj_weight.chunk(3), module.out_proj.weight)
    assert_same_function(out, module(x, x, x)[0], [x, *module.parameters()])


@BOTH
@HEAD_SIZES
def test_self_attention_bias_is_t5s(ours, size):
    config = T5Config(d_model=48, d_kv=size, num_heads=2, attn_implementation="eager")
    module, (x,) = randomised(T5Attention(config, has_relative_attention_bias=True)), leaves((2, 21, 48))
    weights = [getattr(module, name).weight for name in "qkvo"]
    out = ours.self_attention_bias(x, *weights, 2, bias=module.compute_bias(21, 21), scale=1.0)
    assert_same_function(out, module(x)[0], [x, *module.parameters()])


def sam_attention(ours, module, x, window=0):
    projections = module.qkv.weight, module.qkv.bias, module.proj.weight, module.proj.bias
    return ours.self_attention_decomposed_rel_pos(
        x, *projections, module.rel_pos_h, module.rel_pos_w, module.num_attention_heads, window
    )


@BOTH
@HEAD_SIZES
def test_rel_pos_is_sams_on_a_grid_that_is_not_square(ours, size):
    module = SamVisionAttention(SamVisionConfig(hidden_size=2 * size, num_attention_heads=2), 5)
    module.rel_pos_w = torch.nn.Parameter(torch.empty(15, size))
    (x,) = leaves((2, 5, 8, 2 * size))
    assert_same_function(sam_attention(ours, randomised(module), x), module(x)[0], [x, *module.parameters()])


@BOTH
def test_windows_are_sams(ours):
    layer = SamVisionLayer(SamVisionConfig(hidden_size=16, num_attention_heads=2, attn_implementation="eager"), 4)
    (x,), module = leaves((2, 9, 6, 16)), randomised(layer.attn)
    windows, padded = layer.window_partition(x, 4)
    theirs = layer.window_unpartition(module(windows)[0], 4, padded, (9, 6))
    assert_same_function(sam_attention(ours, module, x, 4), theirs, [x, *module.parameters()])


@pytest.mark.slow
@torch.no_grad()
def test_sams_image_encoder_gives_the_same_embedding():
    try:
        encoder = SamModel.from_pretrained("facebook/sam-vit-base").vision_encoder
    except OSError as error:
        pytest.skip(f"facebook/sam-vit-base cannot be fetched: {error}")
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 40, 40), 1024, mode="bicubic")
    expected = encoder(image).last_hidden_state
    for layer in encoder.layers:
        window, layer.window_size = layer.window_size, 0
        layer.attn.forward = lambda hidden_states, module=layer.attn, window=window, **_: (
            sam_attention(bt, module, hidden_states, window),
            None,
        )
    assert_close(encoder(image).last_hidden_state, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cached_pair_gives_the_bits_of_the_whole(backend, dtype):
    whole = next(table()["flash_attention_qkvo"].samples(Make(dtype, backend.device)))
    first = {name: whole.get(name) for name in ("context", "wk", "wv", "bk", "bv", "sk", "sv")}
    rest = {name: value for name, value in whole.items() if name not in (*first, "num_heads")}
    k, v = bt.flash_attention_project_kv(**first, num_heads=2)
    assert torch.equal(bt.flash_attention_q_with_kv_cached(k=k, v=v, **rest), bt.flash_attention_qkvo(**whole))


def test_qkvo_saves_only_its_inputs_and_keeps_their_gradients_apart():
    x, weight = leaves((2, 20, 8), (8, 8))
    context, saved = x.sin(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = bt.flash_attention_qkvo(x, context, *[weight] * 4, 2)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in (x, context, weight)}
    assert_same_function(out, bt.cross_attention(x, x.sin(), *[weight] * 4, 2), [x, weight])


def test_int8_weights_are_their_expansions():
    (x,), weights = leaves((2, 20, 32)), torch.randn(4, 32, 32) / 6
    codes, scales = zip(*map(bt.quantize_int8, weights), strict=True)
    expanded = [c * s[:, None] for c, s in zip(codes, scales, strict=True)]
    named = dict(zip(("sq", "sk", "sv", "so"), scales, strict=True))
    for out in (
        bt.flash_attention_qkvo(x, None, *codes, 4, **named),
        bt.self_attention_bias(x, *codes, 4, None, **named),
    ):
        assert_same_function(out, bt.self_attention(x, *expanded, 4), [x])


def test_projected_keys_can_be_written():
    context, weight = leaves((1, 3, 4), (4, 4))
    k, v = bt.flash_attention_project_kv(context, weight, weight, 2)
    assert_close(
        with_gradients(k.mul_(2), [weight])[1], with_gradients(2 * (context @ weight.T).view_as(v), [weight])[1]
    )


@pytest.mark.parametrize("op", [bt.mha, lambda x, *rest: bt.flash_attention_qkvo(x, None, *rest)])
def test_autocast_lowers_a_layer_and_its_recomputation(op):
    inputs = x, weight = leaves((1, 20, 8), (8, 8))
    with torch.autocast("cpu", torch.float16):
        out = op(x, *[weight] * 4, 2)
    assert out.dtype == torch.float16
    expected = with_gradients(bt.mha(x.half(), *[weight.half() for _ in range(4)], 2), inputs)
    assert_close(with_gradients(out, inputs), expected, rtol=2e-3, atol=1e-2)


def test_flash_attention_qkvo_contract():
    assert_expected_inline(
        contract("flash_attention_qkvo"),
        """\
brotensor::flash_attention_qkvo(Tensor x, Tensor? context, Tensor wq, Tensor wk, Tensor wv, Tensor wo, int num_heads, Tensor? bq=None, Tensor? bk=None, Tensor? bv=None, Tensor? bo=None, Tensor? key_mask=None, bool causal=False, Tensor? sq=None, Tensor? sk=None, Tensor? sv=None, Tensor? so=None) -> Tensor
x must be [B, L, E], got shape [7, 12]
x must be float32, float16, bfloat16 or float64, got int64
context must be [B, Lk, E], got shape [5, 10]
num_heads must be at least 1, got 0
wq must have shape [16, 12], got [16, 11]
wq must have a positive multiple of 4 rows, num_heads, got 0
wk must be [out, in], got shape [8]
wv must be float32, float16 or bfloat16 beside float32 x, got int8
wo must be int8, got float32
bq must have shape [16], got [15]
bv must have shape [6], got [1, 6]
key_mask must be bool, got float32
key_mask must have shape [2, 5], got [5]
sk must have shape [8], got [7]
so must have shape [12], got [7]
wq must have a positive multiple of 3 rows, num_heads, got 16
wk must give a number of heads that divides 4, got 3
wq must give heads of at most 576 features, got 577""",
    )


def test_flash_attention_q_with_kv_cached_contract():
    assert_expected_inline(
        contract("flash_attention_q_with_kv_cached"),
        """\
brotensor::flash_attention_q_with_kv_cached(Tensor x, Tensor k, Tensor v, Tensor wq, Tensor wo, Tensor? bq=None, Tensor? bo=None, Tensor? key_mask=None, bool causal=False, Tensor? sq=None, Tensor? so=None) -> Tensor
x must be [B, L, E], got shape [7, 12]
x must be float32, float16, bfloat16 or float64, got int64
k must have shape [2, 5, 2, 4], got [3, 5, 2, 4]
k must have a head and a feature at least, got shape [2, 5, 0, 4]
v must have shape [2, 5, 2, 3], got [2, 4, 2, 3]
wq must have shape [16, 12], got [16, 11]
wq must have a positive multiple of 4 rows, the head size, got 0
wo must be int8, got float32
bq must have shape [16], got [15]
key_mask must be bool, got float32
key_mask must have shape [2, 5], got [5]
so must have shape [12], got [7]""",
    )


def test_flash_attention_windowed_contract():
    assert_expected_inline(
        contract("flash_attention_windowed"),
        """\
brotensor::flash_attention_windowed(Tensor q, Tensor k, Tensor v, int window, Tensor? key_mask=None) -> Tensor
q must be [B, Lq, H, D], got shape [9, 4, 8]
k must give a number of heads that divides 4, got 3
v must have shape [2, 11, 2, 8], got [2, 10, 2, 8]
window must not be negative, got -1
key_mask must have shape [2, 11], got [1, 11]""",
    )


def test_self_attention_decomposed_rel_pos_contract():
    assert_expected_inline(
        contract("self_attention_decomposed_rel_pos"),
        """\
brotensor::self_attention_decomposed_rel_pos(Tensor x, Tensor w_qkv, Tensor? b_qkv, Tensor wo, Tensor? bo, Tensor rel_pos_h, Tensor rel_pos_w, int num_heads, int window=0) -> Tensor
x must be [B, H, W, E], got shape [1, 20, 8]
x must have a token, or a window, got shape [1, 0, 5, 8]
w_qkv must have shape [24, 8], got [24, 7]
w_qkv must have a positive multiple of 9 rows, three times num_heads, got 24
b_qkv must have shape [24], got [8]
wo must have shape [8, 8], got [8, 7]
rel_pos_h must have shape [7, 4], got [5, 4]
rel_pos_w must have shape [5, 4], got [5, 8]
num_heads must be at least 1, got -1
window must not be negative, got -1""",
    )


def test_the_other_schemas():
    names = "attention mha self_attention cross_attention cross_attention_with_map self_attention_bias"
    schemas = [str(table()[name].op._schema) for name in (*names.split(), "flash_attention_project_kv")]
    assert_expected_inline(
        "\n".join(schemas),
        """\
brotensor::attention(Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor wo, Tensor? key_mask=None) -> Tensor
brotensor::mha(Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor wo, int num_heads, Tensor? bq=None, Tensor? bk=None, Tensor? bv=None, Tensor? bo=None, Tensor? key_mask=None) -> Tensor
brotensor::self_attention(Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor wo, int num_heads, Tensor? key_mask=None) -> Tensor
brotensor::cross_attention(Tensor x, Tensor context, Tensor wq, Tensor wk, Tensor wv, Tensor wo, int num_heads, Tensor? key_mask=None) -> Tensor
brotensor::cross_attention_with_map(Tensor x, Tensor context, Tensor wq, Tensor wk, Tensor wv, Tensor wo, int num_heads, Tensor? key_mask=None, Tensor? bias=None) -> (Tensor, Tensor)
brotensor::self_attention_bias(Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor wo, int num_heads, Tensor? bias, float? scale=None, Tensor? bq=None, Tensor? bk=None, Tensor? bv=None, Tensor? bo=None, Tensor? key_mask=None, Tensor? sq=None, Tensor? sk=None, Tensor? sv=None, Tensor? so=None) -> Tensor
brotensor::flash_attention_project_kv(Tensor context, Tensor wk, Tensor wv, int num_heads, Tensor? bk=None, Tensor? bv=None, Tensor? sk=None, Tensor? sv=None) -> (Tensor, Tensor)""",
    )
