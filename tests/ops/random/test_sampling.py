import pytest
import scipy.stats
import torch
import transformers

import brotensor_torch as bt
from brotensor_torch._ops.random import reference as sampling
from tests.support.backends import EMULATED, internal
from tests.support.contract import assert_expected_inline, contract

# Counter, key and result: the philox4x32 lines for ten rounds in Random123's kat_vectors.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_philox_gives_its_known_answers(line):
    words = torch.tensor([int(word, 16) for word in line.split()])
    assert torch.equal(sampling.philox(list(words[:4]), list(words[4:6])), words[6:])
    low, high, key = words[0:6:2] | words[1:6:2] << 32
    ours = torch.empty(4, dtype=torch.int64)
    with EMULATED.active():
        internal.probe("ProbePhilox", 1, 0, torch.stack([key, low, high]), ours)
    assert torch.equal(ours, words[6:])


def test_row_r_uses_uniform_r_of_the_stream(backend):
    tokens = bt.sample_logits(
        torch.zeros(4, 256, device=backend.device), torch.zeros(2, dtype=torch.int64, device=backend.device)
    )
    assert tokens.tolist() == [0x66, 0xE1, 0xBC, 0x9B]


def test_draws_follow_what_transformers_would_sample_from():
    logits = torch.randn(1, 60) * 2
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(1.3),
            transformers.TopKLogitsWarper(30),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.06),
        ]
    )
    expected = warpers(None, logits)[0].double().softmax(-1) * 40000
    for function in (bt.sample_logits, sampling.sample_logits):
        counts = function(logits.expand(40000, -1), torch.tensor([7, 0]), 1.3, 30, 0.9, 0.06).bincount(minlength=60)
        assert torch.equal(counts > 0, expected > 0)
        assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.01


def test_a_tiny_top_p_gives_the_argmax(backend):
    logits = torch.randn(8, 5000, device=backend.device)
    assert torch.equal(bt.sample_logits(logits, top_p=1e-8), logits.argmax(-1))


@pytest.mark.parametrize(
    ("options", "kept"), [({"top_k": 3}, 3), ({"top_p": 0.3}, 3), ({"top_p": 0.5}, 5), ({"top_p": 0.51}, 6)]
)
def test_ties_go_to_the_lower_index(backend, options, kept):
    tokens = bt.sample_logits(torch.zeros(200, 10, device=backend.device), **options)
    assert tokens.unique().tolist() == list(range(kept))


def test_seeds_repeat_and_draws_differ():
    logits = torch.zeros(20, 1000)

    def twice(**options):
        return [bt.sample_logits(logits, **options).tolist() for _ in range(2)]

    torch.manual_seed(3)
    first = twice()
    torch.manual_seed(3)
    assert twice() == first == twice(generator=torch.Generator().manual_seed(3))
    assert first[0] != first[1]
    with pytest.raises(RuntimeError, match="generator must be None when rng is given"):
        bt.sample_logits(logits, torch.tensor([1, 2]), generator=torch.Generator())


def test_two_draws_in_one_graph_differ():
    draw = torch.compile(lambda logits: (bt.sample_logits(logits), bt.sample_logits(logits)), fullgraph=True)
    assert not torch.equal(*draw(torch.zeros(20, 1000)))


def test_sample_logits_contract():
    assert_expected_inline(
        contract("sample_logits"),
        """\
brotensor::sample_logits(Tensor logits, Tensor rng, float temperature=1., int top_k=0, float top_p=1., float min_p=0.) -> Tensor
logits must have at least one dimension, got shape []
logits must have at least one token, got shape [3, 0]
logits must be float32, float16, bfloat16 or float64, got int64
logits must not hold NaN, got one in row 1
logits must have a token above -inf, got none in row 0
rng must be int64, got int32
rng must have shape [2], got [3]
temperature must be finite and at least 0, got -0.5
top_k must not be negative, got -1
top_p must be between 0 and 1, got 1.5
min_p must be between 0 and 1, got nan""",
    )


@pytest.mark.parametrize("largest", [0.0, -0.0, 1e-40])
def test_a_largest_logit_of_zero_is_found(backend, largest):
    logits = torch.full((2, 10), -50.0, device=backend.device).index_fill(
        1, torch.tensor(3).to(backend.device), largest
    )
    for options in ({"temperature": 0.0}, {"top_k": 1}, {"top_p": 0.3}):
        assert bt.sample_logits(logits, **options).tolist() == [3, 3]
