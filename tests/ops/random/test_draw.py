import math
import subprocess

import pytest
import scipy.stats
import torch
from torch.utils.cpp_extension import get_cxx_compiler, include_paths

import brotensor_torch as bt
from brotensor_torch._ops.random import reference as draw
from tests.support.backends import ALL
from tests.support.contract import assert_expected_inline, contract

COUNT = 100_000


@pytest.mark.parametrize("on", ALL, ids=str)
def test_the_stream_starts_with_the_published_answer(on):
    with on.active():
        found = bt.rand_uniform(torch.zeros(2, dtype=torch.int64, device=on.device), [4])
    assert (found * 2**24).tolist() == [word >> 8 for word in (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)]


def test_the_stream_is_atens_philox(tmp_path):
    (tmp_path / "words.cpp").write_text("""
        #include <ATen/core/PhiloxRNGEngine.h>
        #include <cstdio>
        int main() {
          at::Philox4_32 engine(0x123456789abcdef, 0, 0xfffffff0);
          for (int i = 0; i < 1030; ++i) std::printf("%u ", engine());
        }""")
    includes = [f"-I{path}" for path in include_paths()]
    subprocess.run([*get_cxx_compiler().split(), "-std=c++20", *includes, "words.cpp"], cwd=tmp_path, check=True)
    expected = [int(word) >> 8 for word in subprocess.check_output(tmp_path / "a.out").split()]
    for on in ALL:
        with on.active():
            found = bt.rand_uniform(torch.tensor([0x123456789ABCDEF, 0xFFFFFFF0], device=on.device), [1030])
        assert (found * 2**24).tolist() == expected


@pytest.mark.parametrize(
    ("name", "options", "law"),
    [
        ("rand_uniform", (), scipy.stats.uniform()),
        ("randn", (), scipy.stats.norm()),
        *(
            ("randn_truncated", bounds, scipy.stats.truncnorm(*bounds))
            for bounds in ((-2, 2), (5, 6), (-math.inf, -30))
        ),
    ],
)
def test_goodness_of_fit(backend, name, options, law):
    found = getattr(bt, name)(torch.tensor([1, 0], device=backend.device), [COUNT], *options).cpu().double()
    assert scipy.stats.kstest(found, law.cdf).pvalue > 0.01
    assert abs(scipy.stats.pearsonr(found[1:], found[:-1]).statistic) < 3 / math.sqrt(COUNT)
    assert law.support()[0] <= found.min() and found.max() <= law.support()[1]


def test_bernoulli_and_xavier_fit(backend):
    rng = torch.tensor([2, 0], device=backend.device)
    assert scipy.stats.binomtest(int(bt.rand_bernoulli(rng, [COUNT], 0.3, torch.bool).sum()), COUNT, 0.3).pvalue > 0.01
    ours = bt.xavier_init(torch.nn.Parameter(torch.empty(100, 40, 5, 5, device=backend.device)), rng, 2.0)
    theirs = torch.nn.init.xavier_uniform_(torch.empty(ours.shape), 2.0)
    assert scipy.stats.ks_2samp(ours.detach().cpu().flatten(), theirs.flatten()).pvalue > 0.01


@pytest.mark.parametrize("on", ALL, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("gain", [0.0, 1.0, 1.7])
def test_xavier_has_the_same_values_everywhere(on, dtype, gain):
    rng, expected = torch.tensor([4, 0]), torch.empty(300, 170, dtype=dtype)
    draw.xavier_init(expected, rng, gain)
    with on.active():
        found = bt.xavier_init(torch.empty_like(expected, device=on.device), rng.to(on.device), gain)
    assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_values_stay_within_their_bounds(backend, dtype):
    rng = torch.tensor([3, 0], device=backend.device)
    assert bt.rand_uniform(rng, [COUNT], dtype).max().item() == 1 - torch.finfo(dtype).eps / 2
    found = bt.randn_truncated(rng, [COUNT], -0.3, 0.3, dtype).float()
    assert -0.3 <= found.min().item() < -0.29 and 0.29 < found.max().item() <= 0.3


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_two_draws_in_one_graph_differ_and_the_seed_repeats_them(compiler):
    twice = torch.compile(lambda: torch.stack([bt.randn((9,)), bt.randn(size=(9,))]), backend=compiler, fullgraph=True)
    torch.manual_seed(3)
    first, second = twice(), twice()
    torch.manual_seed(3)
    assert torch.equal(twice(), first) and not torch.equal(*first) and not torch.equal(first, second)


def test_a_generator_repeats_and_contradictions_are_refused():
    assert torch.equal(*(bt.rand_uniform([5], generator=torch.Generator().manual_seed(1)) for _ in range(2)))
    assert bt.randn([5], device="meta").is_meta
    rng = torch.tensor([1, 2])
    for name, call in {
        "generator": lambda: bt.randn(rng, [5], generator=torch.Generator()),
        "device": lambda: bt.randn(rng, [5], device="meta"),
        "size": lambda: bt.randn(rng),
    }.items():
        with pytest.raises(RuntimeError, match=f"^brotensor::randn: {name} must"):
            call()


def test_contracts():
    names = "rand_uniform", "randn", "rand_bernoulli", "randn_truncated", "xavier_init"
    assert_expected_inline(
        "\n".join(map(contract, names)),
        """\
brotensor::rand_uniform(Tensor rng, SymInt[] size, ScalarType? dtype=None) -> Tensor
rng must be int64, got float32
rng must have shape [2], got [3]
size must not be negative, got [2, -1]
dtype must be float32, float16 or bfloat16, got complex64
brotensor::randn(Tensor rng, SymInt[] size, ScalarType? dtype=None) -> Tensor
rng must be int64, got float32
rng must have shape [2], got [3]
size must not be negative, got [2, -1]
dtype must be float32, float16 or bfloat16, got complex64
brotensor::rand_bernoulli(Tensor rng, SymInt[] size, float p, ScalarType? dtype=None) -> Tensor
rng must be int64, got float32
rng must have shape [2], got [3]
size must not be negative, got [2, -1]
dtype must be float32, float16, bfloat16, float64, a signed integer, uint8 or bool, got complex64
p must be between 0 and 1, got 1.5
brotensor::randn_truncated(Tensor rng, SymInt[] size, float low=-2., float high=2., ScalarType? dtype=None) -> Tensor
rng must be int64, got float32
rng must have shape [2], got [3]
size must not be negative, got [2, -1]
dtype must be float32, float16 or bfloat16, got complex64
high must be above low, which is -2, got -2
low must be at most 10000, got nan
low must be at most 10000, got 100000
dtype must have a value from 1.001 to 1.002, got bfloat16
brotensor::xavier_init(Tensor(a!) weight, Tensor rng, float gain=1.) -> ()
weight must be [out, in, ...], got shape [5]
weight is written, so its elements must not share memory, got strides [0, 1]
rng must have shape [2], got [1]
gain must be finite and at least 0, got -1""",
    )
