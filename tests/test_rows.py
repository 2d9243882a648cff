import pytest
import torch
import torch.nn.functional as F
from contract import assert_expected_inline, contract

import brotensor_torch as bt
from brotensor_torch.reference import rows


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
