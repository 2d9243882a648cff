import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import view_as_complex, view_as_real
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.audio import reference as spectral
from tests.support.backends import ALL
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves

LENGTHS = pytest.mark.parametrize("n", [1, 2, 400, 997, 1024])
EVERYWHERE = pytest.mark.parametrize("on", ALL, ids=str)


def assert_near(ours, theirs):
    theirs = torch.as_tensor(theirs).cpu()
    theirs = view_as_real(theirs) if theirs.is_complex() else theirs
    assert_close(ours.cpu().double(), theirs.double(), rtol=0, atol=3e-6 * max(theirs.abs().max(), 1))


@LENGTHS
@pytest.mark.parametrize("norm", ["backward", "forward", "ortho"])
def test_the_transforms_are_numpys(backend, n, norm):
    z = torch.randn(3, n, 2)
    values, z = view_as_complex(z.double()).numpy(), z.to(backend.device)
    for module in (bt, spectral):
        assert_near(module.fft(z, norm), np.fft.fft(values, norm=norm))
        assert_near(module.ifft(z, norm), np.fft.ifft(values, norm=norm))
        assert_near(module.rfft(z[..., 0], norm), np.fft.rfft(values.real, norm=norm))
        for length in (n, 2 * n + 1):
            assert_near(module.irfft(z, length, norm), np.fft.irfft(values, length, norm=norm))


@LENGTHS
@pytest.mark.parametrize(("center", "normalized", "short"), [(True, False, False), (False, True, True)])
def test_stft_and_istft_are_torchs(backend, n, center, normalized, short):
    x, hop = torch.randn(2, 3 * n + 5, device=backend.device), max(n // 4, 1)
    window = torch.hamming_window(max(n - 3 * short, 1), device=backend.device)
    theirs = torch.stft(x, n, hop, len(window), window, center, normalized=normalized, return_complex=True)
    for module in (bt, spectral):
        assert_near(module.stft(x, window, n, hop, center, normalized), theirs)
        # A spectrogram that no signal has, which torch inverts only if every sample is covered.
        z, whole = theirs * torch.randn_like(theirs), torch.hamming_window(n, device=backend.device)
        for length in (None, 2 * n)[n == 1 :]:  # torch's default length is wrong for n = 1
            expected = torch.istft(z, n, hop, n, whole, center, normalized, length=length)
            assert_near(module.istft(view_as_real(z), whole, n, hop, center, normalized, length), expected)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(
    ("n_fft", "hop", "width"), [(1024, 256, 1024), (400, 160, 400), (997, 331, 997), (512, 100, 301), (15, 20, 9)]
)
def test_istft_undoes_stft_wherever_a_window_covers(backend, n_fft, hop, width, center):
    x, window = torch.randn(2, 5003, device=backend.device), torch.hann_window(width, device=backend.device)
    z = bt.stft(x, window, n_fft, hop, center)
    back = bt.istft(z, window, n_fft, hop, center, length=5003)
    envelope = torch.zeros(5003 + 2 * n_fft, device=backend.device)
    for start in range((n_fft - width) // 2, (n_fft - width) // 2 + hop * z.shape[-2], hop):
        envelope[start : start + width] += window**2
    envelope = envelope[n_fft // 2 * center :][:5003]
    assert_close(back[:, envelope > 1e-4], x[:, envelope > 1e-4], rtol=0, atol=1e-4)
    assert back.isfinite().all() and not back[:, envelope == 0].any()
    assert center or envelope[0] == 0


def test_gradients_are_torchs(backend):
    inputs = x, gains = leaves((2, 300), (33, 1, 2), device=backend.device)
    window = torch.hann_window(50, device=backend.device)
    z = torch.stft(x, 64, 16, 50, window, return_complex=True)
    theirs = torch.istft(torch.polar(z.abs().tanh(), z.angle()) * view_as_complex(gains).conj(), 64, 16, 50, window)
    z = bt.stft(x, window, 64, 16)
    z = bt.complex_mul(bt.complex_from_polar(bt.complex_abs(z).tanh(), bt.complex_angle(z)), gains, conjugate=True)
    assert_same_function(bt.istft(z, window, 64, 16), theirs, inputs)


def test_silence_has_finite_gradients(backend):
    x = torch.zeros(2, 900, device=backend.device, requires_grad=True)
    z = bt.stft(x, torch.hann_window(400, device=backend.device), 400, 160)
    total = bt.complex_abs(z).sum() + bt.complex_angle(z).sum()
    assert not torch.autograd.grad(total, x, retain_graph=True)[0].any()
    (first,) = torch.autograd.grad(total, x, create_graph=True)
    assert not first.any() and not torch.autograd.grad(first.sum(), x)[0].any()


@EVERYWHERE
def test_magnitudes_and_angles_at_the_extremes(on):
    sizes = torch.tensor([0, 1e-37, 1e-25, 0.3, 1, 7, 1e25, 2e38, math.inf, math.nan])
    z = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2)
    re, im = z.double().numpy().T
    with on.active():
        assert_close(
            bt.complex_abs(z.to(on.device)).cpu(),
            torch.tensor(np.hypot(re, im)).float(),
            rtol=3e-7,
            atol=0,
            equal_nan=True,
        )
        angles, expected = bt.complex_angle(z.to(on.device)).cpu(), torch.tensor(np.arctan2(im, re)).float()
    assert_close(angles, expected, rtol=3e-7, atol=1e-38, equal_nan=True)
    assert torch.equal(angles.signbit()[~expected.isnan()], expected.signbit()[~expected.isnan()])


def test_complex_dtypes_are_taken():
    a, b, window = *torch.randn(2, 5, 9, dtype=torch.complex64), torch.hann_window(8)
    assert_close(bt.fft(a.conj()), torch.fft.fft(a.conj()))
    assert_close(bt.ifft(a), torch.fft.ifft(a))
    assert_close(bt.irfft(a, 16), torch.fft.irfft(a, 16))
    assert_close(bt.istft(a.mT.contiguous().mT, window, 8, 2), torch.istft(a, 8, 2, window=window))
    assert_close(bt.complex_mul(view_as_real(a), b), a * b)
    assert_close(bt.complex_mul(torch.ones(2, dtype=torch.bfloat16), b), (1 + 1j) * b)
    assert_close((bt.complex_abs(a), bt.complex_angle(a)), (a.abs(), a.angle()))
    assert_close(bt.complex_from_polar(a.abs(), a.angle()), view_as_real(a))


def test_results_can_be_written_in_place():
    (x,) = leaves((3, 8))
    assert_same_function(bt.fft(bt.rfft(x).mul_(2)).mul_(2), 4 * view_as_real(torch.fft.fft(torch.fft.rfft(x))), [x])


def test_one_graph_serves_every_length():
    def denoise(x, window):
        z = bt.stft(x, window, 32, 8)
        z = bt.complex_from_polar(F.relu(bt.complex_abs(z) - 1), bt.complex_angle(z))
        return bt.irfft(bt.rfft(bt.istft(z, window, 32, 8, length=x.shape[-1])), x.shape[-1])

    counter, window = CompileCounterWithBackend("aot_eager"), torch.hann_window(32)
    compiled = torch.compile(denoise, backend=counter, fullgraph=True, dynamic=True)
    for length in (100, 131, 257):
        (x,) = leaves((2, length))
        assert_same_function(compiled(x, window), denoise(x, window), [x])
    assert counter.frame_count == 1


def test_transform_contracts():
    assert_expected_inline(
        "\n".join(map(contract, ("fft", "ifft", "rfft", "irfft"))),
        """\
brotensor::fft(Tensor z, str norm="backward") -> Tensor
z must be [..., n, 2], got shape [2]
z must be [..., n, 2], got shape [4, 3]
z must have at least one point to transform, got shape [4, 0, 2]
z must be float32, float16, bfloat16 or float64, got complex64
norm must be backward, forward or ortho, got 'none'
brotensor::ifft(Tensor z, str norm="backward") -> Tensor
z must be [..., n, 2], got shape [2]
z must be [..., n, 2], got shape [4, 3]
z must have at least one point to transform, got shape [4, 0, 2]
z must be float32, float16, bfloat16 or float64, got complex64
norm must be backward, forward or ortho, got 'none'
brotensor::rfft(Tensor x, str norm="backward") -> Tensor
x must have at least one dimension, got shape []
x must have at least one point to transform, got shape [4, 0]
x must be float32, float16, bfloat16 or float64, got int64
norm must be backward, forward or ortho, got 'none'
brotensor::irfft(Tensor z, SymInt length, str norm="backward") -> Tensor
z must be [..., n, 2], got shape [2]
z must be [..., n, 2], got shape [4, 3]
z must have at least one point to transform, got shape [4, 0, 2]
z must be float32, float16, bfloat16 or float64, got complex64
norm must be backward, forward or ortho, got 'none'
length must be at least 1, got 0""",
    )


def test_complex_contracts():
    assert_expected_inline(
        "\n".join(map(contract, ("complex_mul", "complex_abs", "complex_angle", "complex_from_polar"))),
        """\
brotensor::complex_mul(Tensor a, Tensor b, bool conjugate=False) -> Tensor
a must be [..., 2], got shape [2, 3, 19, 1]
b must be [..., 2], got shape []
b must broadcast with a of shape [2, 3, 19, 2], got shape [18, 2]
b must be float32, float16 or bfloat16 beside float32 a, got float64
brotensor::complex_abs(Tensor z) -> Tensor
z must be [..., 2], got shape []
z must be [..., 2], got shape [4, 3]
z must be float32, float16, bfloat16 or float64, got int64
brotensor::complex_angle(Tensor z) -> Tensor
z must be [..., 2], got shape []
z must be [..., 2], got shape [4, 3]
z must be float32, float16, bfloat16 or float64, got int64
brotensor::complex_from_polar(Tensor magnitude, Tensor phase) -> Tensor
magnitude must be float32, float16, bfloat16 or float64, got int64
phase must broadcast with magnitude of shape [2, 3, 19], got shape [18]
phase must be float32, float16 or bfloat16 beside float32 magnitude, got int64""",
    )


def test_short_time_contracts():
    assert_expected_inline(
        contract("stft") + "\n" + contract("istft"),
        """\
brotensor::stft(Tensor x, Tensor window, int n_fft, int hop_length, bool center=True, bool normalized=False) -> Tensor
x must have at least one dimension, got shape []
x must have more than n_fft / 2 samples to reflect, which is 8, got 8
x must have at least n_fft samples, which is 16, got 15
n_fft must be from 1 to 2^30, got 0
hop_length must be from 1 to 2^30, got 0
hop_length must be from 1 to 2^30, got 4611686018427387904
window must have from 1 to n_fft samples, which is 16, got 17
window must have from 1 to n_fft samples, which is 16, got 0
window must be [W], got shape [1, 16]
window must be float32, float16 or bfloat16 beside float32 x, got int64
brotensor::istft(Tensor z, Tensor window, int n_fft, int hop_length, bool center=True, bool normalized=False, SymInt? length=None) -> Tensor
z must be [..., bins, frames, 2], got shape [9, 2]
z must have n_fft / 2 + 1 bins, which is 9, got shape [16, 13, 2]
z must have at least one frame, got shape [9, 0, 2]
length must not be negative, got -1
n_fft must be from 1 to 2^30, got 0
hop_length must be from 1 to 2^30, got 0
hop_length must be from 1 to 2^30, got 4611686018427387904
window must have from 1 to n_fft samples, which is 16, got 17
window must have from 1 to n_fft samples, which is 16, got 0
window must be [W], got shape [1, 16]
window must be float32, float16 or bfloat16 beside float32 z, got int64""",
    )
