import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.norm import reference as standardise
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves

# Each takes the ops' module, x, and two vectors.
NORMS = {
    "layer": (
        lambda o, x, w, b: o.layer_norm(x.movedim(1, -1), w, b),
        lambda x, w, b: F.layer_norm(x.movedim(1, -1), [6], w, b),
    ),
    "group": (
        lambda o, x, w, b: o.group_norm(x, 2, w, b, 1e-5, "silu"),
        lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)),
    ),
    "batch": (lambda o, x, w, b: o.batch_norm(x, w, b)[0], lambda x, w, b: F.batch_norm(x, None, None, w, b, True)),
}
LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])


@LAYOUTS
@pytest.mark.parametrize("name", NORMS)
def test_they_and_their_references_are_torchs(backend, name, layout):
    inputs = x, *vectors = leaves((3, 6, 4, 5), (6,), (6,), device=backend.device)
    ours, theirs = NORMS[name]
    for module in (bt, standardise):
        assert_same_function(ours(module, x.contiguous(memory_format=layout), *vectors), theirs(*inputs), inputs)


@LAYOUTS
def test_the_others_are_torchs_and_keep_the_layout(backend, layout):
    inputs = x, weight, bias = leaves((3, 6, 4, 5), (6,), (6,), device=backend.device)
    given, laid = (torch.rand(2, 6) + 0.5).to(backend.device), x.contiguous(memory_format=layout)
    for module in (bt, standardise):
        ours = module.batch_norm_inference(laid, *given, weight, bias), module.l2_normalize_nchw(laid)
        assert_same_function(ours, (F.batch_norm(x, *given, weight, bias), F.normalize(x)), inputs)
    assert bt.l2_normalize_nchw(laid).stride() == bt.group_norm(laid, 3).stride() == laid.stride()


@LAYOUTS
@pytest.mark.parametrize("name", NORMS)
def test_values_with_mean_1000_and_spread_1_match_float64(backend, name, layout):
    x = (torch.randn(2, 6, 100, 90) + 1000).contiguous(memory_format=layout)[:, :, : 2 if name == "layer" else None]
    inputs, (ours, theirs) = [t.requires_grad_() for t in (x, torch.randn(6), torch.randn(6))], NORMS[name]
    found, expected = ours(bt, *(t.to(backend.device) for t in inputs)).cpu(), theirs(*(t.double() for t in inputs))
    assert_same_function(found, expected.float(), inputs[:1])


def test_a_row_of_a_million_keeps_its_variance(backend):
    x = torch.randn(2**20) + 1000
    assert_close(bt.layer_norm(x.to(backend.device)).cpu(), F.layer_norm(x.double(), x.shape).float())


def test_a_pixel_of_zeros_has_zeros_and_a_finite_gradient(backend):
    x = torch.zeros(1, 3, 2, device=backend.device, requires_grad=True)
    assert_same_function(bt.l2_normalize_nchw(x, 0.5), F.normalize(x, eps=0.5), [x])


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"),
    [
        ("LayerNorm", [(4, 5)], {}, (3, 4, 5)),
        ("LayerNorm", [5], {"bias": False}, (3, 5)),
        ("RMSNorm", [(4, 5)], {}, (3, 4, 5)),
        ("GroupNorm", [2, 4], {}, (3, 4, 5)),
        ("BatchNorm1d", [4], {"momentum": None}, (3, 4)),
        ("BatchNorm2d", [4], {}, (3, 4, 5, 2)),
        ("BatchNorm3d", [4], {"affine": False, "track_running_stats": False}, (3, 4, 5, 2, 2)),
    ],
)
def test_a_layer_is_torchs_and_their_states_load_either_way(name, arguments, options, shape):
    ours, theirs = (getattr(nn, name)(*arguments, **options) for nn in (bt.nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for function, training in ((ours, True), (compiled, True), (ours, False)):
        (x,) = leaves(shape)
        ours.train(training)
        assert_same_function(function(x), theirs.train(training)(x), [x])
    assert_close(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


def test_a_refused_batch_leaves_the_running_statistics():
    layer = bt.nn.BatchNorm1d(4)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="batch_norm: x must have more than one value for each channel"):
        layer(torch.randn(1, 4))
    with pytest.raises(RuntimeError, match="batch_norm: running_var must have shape"):
        bt.batch_norm(torch.randn(3, 4), running_mean=layer.running_mean, running_var=torch.ones(3))
    bt.batch_norm(torch.randn(0, 4), running_mean=layer.running_mean, running_var=layer.running_var)
    assert_close(layer.state_dict(), before)


def test_a_layer_names_what_does_not_fit():
    with pytest.raises(RuntimeError, match=r"LayerNorm: input must end in \[4, 5\], got shape \[5, 4\]"):
        bt.nn.LayerNorm((4, 5))(torch.ones(5, 4))
    with pytest.raises(RuntimeError, match="activation must"):
        bt.nn.GroupNorm(1, 2, activation="swish")


def test_contracts():
    names = "layer_norm", "group_norm", "batch_norm", "batch_norm_inference", "l2_normalize_nchw", "pixel_norm"
    assert_expected_inline(
        "\n".join(map(contract, names)),
        """\
brotensor::layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05) -> Tensor
x must have at least one dimension, got shape []
weight must have shape [19], got [1]
bias must have shape [19], got [1, 6]
eps must be finite and at least 0, got -1
brotensor::group_norm(Tensor x, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none") -> Tensor
x must be [N, C, ...], got shape []
weight must have shape [6], got [1]
bias must have shape [6], got [1, 6]
eps must be finite and at least 0, got -1
num_groups must divide the 6 channels, got 4
num_groups must be at least 1, got 0
activation must be none, relu, gelu, gelu_exact, silu or quick_gelu, got 'swish'
brotensor::batch_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05) -> (Tensor, Tensor, Tensor)
x must be [N, C, ...], got shape []
weight must have shape [6], got [1]
bias must have shape [6], got [1, 6]
eps must be finite and at least 0, got -1
brotensor::batch_norm_inference(Tensor x, Tensor mean, Tensor var, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05) -> Tensor
x must be [N, C, ...], got shape []
weight must have shape [6], got [1]
bias must have shape [6], got [1, 6]
eps must be finite and at least 0, got -1
mean must have shape [6], got [1, 6]
var must be float32, float16 or bfloat16 beside float32 x, got int64
brotensor::l2_normalize_nchw(Tensor x, float eps=9.9999999999999998e-13) -> Tensor
x must be [N, C, ...], got shape [6]
eps must be finite and at least 0, got nan
brotensor::pixel_norm(Tensor x, float eps=1e-08) -> Tensor
x must have at least one dimension, got shape []
eps must be finite and at least 0, got -1""",
    )
