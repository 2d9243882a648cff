import pytest
import torch
from torch.testing import assert_close

import brotensor_torch as bt
from tests.support.contract import assert_expected_inline, contract


def test_the_best_are_torchs(backend):
    x = torch.randn(3, 5000).index_fill(1, torch.tensor([77]), torch.nan).to(backend.device)
    for k in (1, 5, 50):
        assert_close(bt.top_k_rows(x, k), tuple(x.topk(k)), equal_nan=True)
    assert bt.argmax_rows(x).tolist() == [77] * 3


@pytest.mark.parametrize("width", [2, 8, 16, 31, 32, 33, 64, 65, 136, 2048, 2049])
def test_a_few_of_a_short_row_are_a_stable_sorts(backend, width):
    x = torch.randn(8, width)
    x[1], x[2], x[3] = x[1].round(), (8 * x[2]).round(), x[3].sign() * 0
    x[4], x[5, 1:], x[6, -1] = x[4].masked_fill(x[4] > 1, torch.inf), -torch.inf, torch.nan
    x[7, ::32] += 9  # the best share a lane
    x[0, : width // 9] = -torch.nan
    values, places = x.sort(descending=True, stable=True)
    for k in {min(width, k) for k in (1, 2, 8, 16, 17)}:
        found = bt.top_k_rows(x.to(backend.device), k)
        assert_close(found, (values[:, :k], places[:, :k]), rtol=0, atol=0, equal_nan=True, check_device=False)


def test_ties_go_to_the_lower_index(backend):
    x = (torch.arange(3000, device=backend.device) % 7 == 3).float()
    assert bt.argmax_rows(x) == 3
    for k in (4, 40):
        assert bt.top_k_rows(x, k)[1].tolist() == list(range(3, 7 * k, 7))


def test_a_count_past_float32s_integers_is_exact():
    assert bt.rows_count_above(torch.ones(()).expand(2**24 + 3), 0, 1).tolist() == [2**24 + 3, 0]


def test_long_sums_stay_accurate(backend):
    x = torch.full((2**18, 2), 0.1, device=backend.device)
    for found in (bt.sum_cols(x), bt.sum_rows(x.mT.contiguous())):
        assert_close(found, x[0] * 2**18, rtol=2e-6, atol=0)


def test_contracts():
    names = "sum_rows", "sum_cols", "masked_mean_pool", "rows_count_above", "argmax_rows", "top_k_rows"
    assert_expected_inline(
        "\n".join(map(contract, names)),
        """\
brotensor::sum_rows(Tensor x) -> Tensor
x must have at least one dimension, got shape []
x must be float32, float16, bfloat16 or float64, got int64
brotensor::sum_cols(Tensor x) -> Tensor
x must have at least two dimensions, got shape []
x must be float32, float16, bfloat16 or float64, got int64
brotensor::masked_mean_pool(Tensor x, Tensor? mask=None) -> Tensor
x must have at least two dimensions, got shape [19]
mask must be bool, got float32
mask must broadcast to [2, 3], got shape [2, 19]
brotensor::rows_count_above(Tensor x, float low, float high) -> Tensor
x must have at least one dimension, got shape []
x must be float32, float16, bfloat16 or float64, got int64
brotensor::argmax_rows(Tensor x) -> Tensor
x must have at least one dimension, got shape []
x must be float32, float16, bfloat16 or float64, got int64
x must have a value in each row, got shape [2, 0]
brotensor::top_k_rows(Tensor x, int k) -> (Tensor, Tensor)
x must have at least one dimension, got shape []
x must be float32, float16, bfloat16 or float64, got int64
k must be from 0 to the 19 values of a row, got -1
k must be from 0 to the 19 values of a row, got 20""",
    )
