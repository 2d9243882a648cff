import numpy as np
import pytest
import scipy.signal
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.stylegan import reference as stylegan
from brotensor_torch._runtime.reference import reference_of
from brotensor_torch.compat.stylegan import bias_act, filtered_lrelu, upfirdn2d
from tests.support.backends import KINDS
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves
from tests.support.processes import python

FACTORS = st.lists(st.integers(1, 5), min_size=2, max_size=2)
PADDING = st.lists(st.integers(-3, 9), min_size=4, max_size=4)
SIZE = st.tuples(st.integers(1, 9), st.integers(1, 30))
TAPS = st.lists(st.integers(1, 7), min_size=1, max_size=2)


@pytest.mark.parametrize("function", [bt.upfirdn2d, stylegan.upfirdn2d], ids=["kernel", "reference"])
@pytest.mark.parametrize(("up", "down"), [([1, 1], [1, 1]), ([2, 3], [1, 2]), ([1, 4], [3, 4]), ([160, 1], [147, 1])])
def test_it_is_scipys_along_each_axis(backend, function, up, down):
    x, across, along = torch.randn(1, 2, 7, 10), torch.randn(5), torch.randn(4)
    theirs = scipy.signal.upfirdn(across, x.double(), up[0], down[0], axis=3)
    theirs = torch.from_numpy(scipy.signal.upfirdn(along, theirs, up[1], down[1], axis=2)).float()
    # scipy keeps every overlap, and puts no zeros after the last sample.
    padding = [4, 5 - up[0], 3, 4 - up[1]]
    ours = function(x.to(backend.device), torch.outer(along, across).to(backend.device), up, down, padding)
    assert_close(ours.cpu(), theirs)


@pytest.mark.parametrize("on", KINDS, ids=str)
@given(size=SIZE, taps=TAPS, up=FACTORS, down=FACTORS, padding=PADDING, flip=st.booleans(), last=st.booleans())
def test_any_resampling_is_the_references(on, size, taps, up, down, padding, flip, last):
    assume(size[1] * up[0] + sum(padding[:2]) >= taps[-1] and size[0] * up[1] + sum(padding[2:]) >= taps[0])
    inputs = (x,) = leaves((1, 2, *size), device=on.device)
    x = x.contiguous(memory_format=torch.channels_last) if last else x
    arguments = x, torch.randn(taps, device=on.device) / 3, up, down, padding, flip
    with on.active():
        assert_same_function(bt.upfirdn2d(*arguments), stylegan.upfirdn2d(*arguments), inputs)


@pytest.mark.parametrize("on", KINDS, ids=str)
@given(size=SIZE, fu=TAPS, fd=TAPS, factors=FACTORS, padding=PADDING, flip=st.booleans())
def test_any_filtered_activation_is_the_references(on, size, fu, fd, factors, padding, flip):
    for length, sides, d in ((size[1], padding[:2], -1), (size[0], padding[2:], 0)):
        assume(length * factors[0] + sum(sides) - fu[d] + 1 >= fd[d])
    torch.manual_seed(0)
    inputs = x, bias = leaves((1, 2, *size), (2,), device=on.device)
    filters = (torch.randn(taps, device=on.device) / 4 for taps in (fu, fd))
    arguments = x, *filters, bias, *factors, padding, 1.5, 0.25, 1.0, flip
    with on.active():
        assert_same_function(bt.filtered_lrelu(*arguments), stylegan.filtered_lrelu(*arguments), inputs)


def test_an_inserted_zero_is_never_multiplied(backend):
    f = torch.tensor([[1.0, torch.inf]], device=backend.device)
    y = bt.upfirdn2d(torch.ones(1, 1, 20, 20, device=backend.device), f, (2, 1), 1, (1, 0, 0, 0))
    assert (y[..., ::2] == 1).all() and y[..., 1::2].isinf().all()


@pytest.mark.parametrize("act", list(bias_act.activation_funcs))
def test_each_activation_is_torchs_to_the_second_derivative(backend, act):
    inputs = x, bias = leaves((3, 5, 4), (5,), device=backend.device)
    function = {"linear": torch.clone, "lrelu": lambda t: F.leaky_relu(t, 0.2), "swish": F.silu}.get(act) or getattr(
        F, act
    )

    def with_slopes(y):
        return y, *torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)

    theirs = (function(x + bias[:, None]) * bias_act.activation_funcs[act].def_gain).clamp(-0.9, 0.9)
    assert_same_function(with_slopes(bt.bias_act(x, bias, 1, act, clamp=0.9)), with_slopes(theirs), inputs)


def test_softplus_keeps_its_accuracy_in_the_tail(backend):
    x = torch.linspace(-80, 20, 1001)
    assert_close(
        bt.bias_act(x.to(backend.device), act="softplus").cpu(), F.softplus(x.double()).float(), rtol=2e-6, atol=0
    )


@pytest.mark.parametrize("penalised", [0, 2], ids=["R1", "path length"])
def test_a_gradient_penalty_is_the_references(backend, penalised):
    inputs = leaves((2, 3, 9, 9), (4, 3, 3, 3), (2, 3), (4,), device=backend.device)
    f = upfirdn2d.setup_filter(scipy.signal.firwin(8, 0.4), backend.device)

    def penalty(find, x, weight, styles, bias):
        y = find("filtered_lrelu")(
            find("modulated_conv2d")(x, weight, styles, padding=1), f, f, bias, 2, 2, [7, 6, 7, 6]
        )
        score = find("bias_act")(find("upfirdn2d")(y, f, down=[2], padding=[3]), bias, act="swish")
        return torch.autograd.grad(score.sum(), inputs[penalised], create_graph=True)[0].square().sum()

    assert_same_function(penalty(lambda name: getattr(bt, name), *inputs), penalty(reference_of, *inputs), inputs)


def test_the_upsampled_image_never_exists_whole():
    code = """
import torch, brotensor_torch as bt
from tests.support.processes import peak_bytes
x, f = torch.randn(1, 8, 1000, 1000, requires_grad=True), torch.rand(12)
before = peak_bytes()
torch.autograd.grad(y := bt.filtered_lrelu(x, f, f, None, 4, 4, 11), x, y.detach())
print(peak_bytes() - before, x.nbytes)"""
    grown, size = map(int, python(code))
    assert grown < 4 * size


@pytest.mark.parametrize("impl", ["cuda", "ref"])
class TestStyleGANsCalls:
    def test_a_flat_image_stays_flat_at_the_expected_size(self, backend, impl):
        x, f = torch.ones(1, 2, 12, 18, device=backend.device), upfirdn2d.setup_filter([1, 3, 3, 1], backend.device)
        for y, size in (
            (upfirdn2d.filter2d(x, f, impl=impl), (12, 18)),
            (upfirdn2d.upsample2d(x=x, f=f, up=np.int64(2), impl=impl), (24, 36)),
            (upfirdn2d.upsample2d(x, f, [2, 1], padding=[1, 2], impl=impl), (16, 38)),
            (upfirdn2d.downsample2d(x, f, np.array([3, 2]), impl=impl), (6, 6)),
            (upfirdn2d.downsample2d(x, None, impl=impl), (6, 9)),
        ):
            assert y.shape[2:] == size and y[0, 0, size[0] // 2, size[1] // 2 - 1 :][:2].tolist() == [1, 1]

    def test_the_usual_filter_upsamples_bilinearly(self, backend, impl):
        x, f = torch.randn(1, 2, 6, 7, device=backend.device), upfirdn2d.setup_filter([1, 3, 3, 1], backend.device)
        assert_close(upfirdn2d.upsample2d(x, f, padding=-1, impl=impl), bt.upsample_bilinear_2x(x)[..., 1:-1, 1:-1])
        assert_close(
            upfirdn2d.downsample2d(x[..., 1:], upfirdn2d.setup_filter([1, 1], x.device), impl=impl),
            F.avg_pool2d(x[..., 1:], 2),
        )

    def test_numpys_numbers_and_short_paddings(self, backend, impl):
        x, b, f = (torch.randn(shape, device=backend.device) for shape in ((2, 3, 8, 8), (3,), (6,)))
        ours = filtered_lrelu.filtered_lrelu(
            x=x,
            fu=f,
            fd=f,
            b=b,
            up=np.int32(2),
            down=2,
            padding=[np.int64(5), 3],
            gain=np.sqrt(2),
            clamp=256,
            impl=impl,
        )
        assert_close(ours, bt.filtered_lrelu(x, f, f, b, 2, 2, [5, 5, 3, 3], clamp=256.0), rtol=1e-5, atol=1e-4)
        ours = bias_act.bias_act(x.half(), b.half(), act="lrelu", gain=np.float32(2), clamp=np.int64(1), impl=impl)
        assert_close(ours, bt.bias_act(x.half(), b.half(), 1, "lrelu", None, 2.0, 1.0))

    def test_bad_arguments_are_named(self, impl):
        x = torch.randn(1, 1, 4, 4)
        for name, call in (
            ("padding", lambda: upfirdn2d.upfirdn2d(x, None, padding=[1, 2, 3], impl=impl)),
            ("up", lambda: upfirdn2d.upsample2d(x, None, up=1.5, impl=impl)),
            ("f", lambda: upfirdn2d.filter2d(x, x, impl=impl)),
            ("down", lambda: filtered_lrelu.filtered_lrelu(x, down=0, impl=impl)),
            ("alpha", lambda: bias_act.bias_act(x, act="relu", alpha=0.5, impl=impl)),
            ("impl", lambda: bias_act.bias_act(x, impl=impl.upper())),
        ):
            with pytest.raises(RuntimeError, match=rf"^brotensor::\w+: {name} must"):
                call()


def test_setting_up_a_filter():
    assert upfirdn2d.setup_filter(None).tolist() == [[1]]
    assert upfirdn2d.setup_filter([1, 3], flip_filter=True, gain=16).tolist() == [[9, 3], [3, 1]]
    assert upfirdn2d.setup_filter([1, 3], gain=16, separable=True).tolist() == [1, 3]
    assert upfirdn2d.setup_filter(np.ones(8), normalize=False).tolist() == [1] * 8
    for bad in ({"f": []}, {"f": [1, -1]}, {"f": [[1]], "separable": True}, {"f": [1], "separable": True, "gain": -1}):
        with pytest.raises(RuntimeError, match=r"^brotensor::setup_filter: (f|gain) must"):
            upfirdn2d.setup_filter(**bad)


def test_contract():
    assert_expected_inline(
        contract("upfirdn2d"),
        """\
brotensor::upfirdn2d(Tensor x, Tensor f, int[2] up=1, int[2] down=1, int[4] padding=0, bool flip_filter=False, float gain=1.) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
f must be [taps] or [y taps, x taps], got shape [2, 2, 2]
f must be [taps] or [y taps, x taps], got shape [0]
f must be floating, got int64
up must be at least 1, got 0
down must be at most 1024, got 2000
padding must be one integer or 4, got 2
f must fit in the padded size of 2, got 4 taps
gain must be finite, got nan""",
    )
    assert_expected_inline(
        contract("bias_act"),
        """\
brotensor::bias_act(Tensor x, Tensor? bias=None, int dim=1, str act="linear", float? alpha=None, float? gain=None, float? clamp=None) -> Tensor
bias must have shape [3], got [19]
dim must be a dimension of x [2, 3, 19], got 3
act must be linear, relu, lrelu, tanh, sigmoid, elu, selu, softplus or swish, got 'gelu'
alpha must be None with swish, as only lrelu has one, got 0.1
gain must be finite, got inf
clamp must be at least 0, got -1""",
    )
    assert_expected_inline(
        contract("filtered_lrelu"),
        """\
brotensor::filtered_lrelu(Tensor x, Tensor? fu=None, Tensor? fd=None, Tensor? bias=None, int up=1, int down=1, int[4] padding=0, float gain=1.4142135623730951, float slope=0.20000000000000001, float? clamp=None, bool flip_filter=False) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
fu must fit in the padded size of 19, got 40 taps
fd must fit in the padded size of 15, got 40 taps
bias must have shape [3], got [5]
up must be at least 1, got 0
slope must be finite, got nan
clamp must be at least 0, got -1""",
    )
