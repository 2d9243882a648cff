"""The tolerance follows the size of the values, and that of the terms where a sum cancels."""

import pytest
import torch

from brotensor_torch._testing.compare import Expected
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table
from brotensor_torch._testing.tolerance import assert_close, sizes_of_terms


@pytest.mark.parametrize("factor", [0.0, 0.9])
def test_a_wrong_bfloat16_softmax_gradient_fails_however_small_it_is(factor):
    expected = Expected(table()["softmax"], {"x": Make(torch.bfloat16)(2, 20000)}, torch.bfloat16)
    gradient = expected.values[1]
    assert gradient.abs().max() < torch.finfo(torch.bfloat16).eps
    expected.assert_close(1, gradient.bfloat16(), "right", times=1)
    with pytest.raises(AssertionError, match="times the tolerance"):
        expected.assert_close(1, (gradient * factor).bfloat16(), "wrong", times=1)


def test_a_sum_that_cancels_has_the_size_of_its_terms():
    terms = torch.tensor([[300.0, 400.0, -700.0]] * 1000, dtype=torch.float64)
    (sizes,) = sizes_of_terms(lambda: [terms.sum(1)])
    assert sizes.median().item() == pytest.approx(terms[0].norm().item() / 2, rel=0.1)  # they pass a single step


def test_a_step_in_a_function_is_not_taken_for_a_large_term():
    (sizes,) = sizes_of_terms(lambda: [torch.arange(100, dtype=torch.float64).floor()])
    assert not sizes.any()


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 1e-3 * (1 + 1e-5)])
def test_one_wrong_element_fails(wrong):
    expected = torch.tensor([1e-3, 1e-3, torch.nan, -torch.inf], dtype=torch.float64)
    assert_close(found := expected.float(), expected, "right")
    found[1] = wrong
    with pytest.raises(AssertionError, match=r"element 1 is .* 1 of 4 are out"):
        assert_close(found, expected, "wrong")
