import pytest
import torch
import torch.nn.functional as F

import brotensor_torch as bt
from brotensor_torch._ops.indexing import reference as rows
from tests.support.backends import ALL, EMULATED
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves


def test_the_reference_is_torchs():
    table, indices = torch.randn(9, 5), torch.randint(9, (3, 4))
    assert torch.equal(rows.embedding_lookup(table, indices), F.embedding(indices, table))


def test_an_index_past_the_table_raises(strict_backend):
    with pytest.raises(RuntimeError, match="embedding_lookup: indices must name rows of the table, got 4"):
        bt.embedding_lookup(torch.randn(4, 8), torch.tensor([0, 4]))


def test_embedding_lookup_contract():
    assert_expected_inline(
        contract("embedding_lookup"),
        """\
brotensor::embedding_lookup(Tensor table, Tensor indices) -> Tensor
table must be [entries, width], got shape [7]
table must be float32, float16, bfloat16 or float64, got int64
indices must be int32 or int64, got float32
indices must name rows of the table, got 7 for 7 rows
indices must name rows of the table, got -1 for 7 rows
indices must name rows of the table, got 4294967296 for 7 rows""",
    )


@pytest.mark.parametrize("name", ["scatter_rows", "scatter_rows_add"])
def test_the_scatters_are_torchs(backend, name):
    inputs = x, rows = leaves((9, 2, 5), (4, 2, 5), device=backend.device)
    indices = torch.tensor([7, 0, 3, 8], device=backend.device)
    theirs = (x.index_add if name.endswith("add") else x.index_copy)(0, indices, rows)
    assert_same_function(getattr(bt, name)(x, indices, rows), theirs, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_repeated_indices_accumulate_with_the_same_bits_in_any_order_of_threads(dtype):
    x, indices, rows = torch.zeros(3, 20, dtype=dtype), torch.randint(3, (3000,)), torch.rand(3000, 20).to(dtype)
    found = []
    for on in ALL:
        with on.active():
            found.append(bt.scatter_rows_add(*(t.to(on.device) for t in (x, indices, rows))).cpu())
    for on, total in zip(ALL, found, strict=True):
        # A GPU sums a frequent index in segments, and a CPU row by row.
        assert torch.equal(total, found[ALL.index(EMULATED) if on.on_gpu else 0])
    for total, sums in ((found[0], torch.float32), (found[ALL.index(EMULATED)], torch.float64)):
        torch.testing.assert_close(total, x.to(sums).index_add(0, indices, rows.to(sums)).to(dtype))


def test_the_other_contracts():
    names = "gather_rows", "scatter_rows", "scatter_rows_", "scatter_rows_add", "scatter_rows_add_"
    assert_expected_inline(
        "\n".join(map(contract, names)),
        """\
brotensor::gather_rows(Tensor x, Tensor indices) -> Tensor
x must have at least one dimension, got shape []
indices must be a vector, got shape [2, 5]
indices must name rows of the table, got 7 for 7 rows
indices must name rows of the table, got -1 for 7 rows
brotensor::scatter_rows(Tensor x, Tensor indices, Tensor rows) -> Tensor
x must have at least one dimension, got shape []
indices must be a vector, got shape [2, 5]
indices must name rows of the table, got 7 for 7 rows
indices must name rows of the table, got -1 for 7 rows
rows must have shape [10, 3, 5], got [9, 3, 5]
brotensor::scatter_rows_(Tensor(a!) x, Tensor indices, Tensor rows) -> ()
x must have at least one dimension, got shape []
indices must be a vector, got shape [2, 5]
indices must name rows of the table, got 7 for 7 rows
indices must name rows of the table, got -1 for 7 rows
rows must have shape [10, 3, 5], got [9, 3, 5]
x is written, so it must not share memory with rows
brotensor::scatter_rows_add(Tensor x, Tensor indices, Tensor rows) -> Tensor
x must have at least one dimension, got shape []
indices must be a vector, got shape [2, 5]
indices must name rows of the table, got 7 for 7 rows
indices must name rows of the table, got -1 for 7 rows
rows must have shape [10, 3, 5], got [9, 3, 5]
brotensor::scatter_rows_add_(Tensor(a!) x, Tensor indices, Tensor rows) -> ()
x must have at least one dimension, got shape []
indices must be a vector, got shape [2, 5]
indices must name rows of the table, got 7 for 7 rows
indices must name rows of the table, got -1 for 7 rows
rows must have shape [10, 3, 5], got [9, 3, 5]
x is written, so it must not share memory with rows""",
    )
