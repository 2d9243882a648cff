"""Tensors beyond 32-bit offsets."""

import functools
import mmap
import sys

import pytest
import torch
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._testing.compare import Expected
from brotensor_torch._testing.entry import map_tensors
from tests.support.backends import route
from tests.support.table import ENTRIES, each, first_sample

BEYOND = 2**31 + 4096
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def untouched(*shape, dtype=torch.bfloat16):
    """Zeros that take memory only where they are written."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | NO_RESERVE), dtype=dtype).view(shape)


def far_apart(t, axis):
    """The same values, with the last slice along an axis more than 2 ** 31 elements from the first."""
    if t.dim() == 0 or t.numel() == 0 or t.shape[axis := axis % t.dim()] == 1:
        return t
    dense = t.movedim(axis, 0).contiguous()
    step = (BEYOND // (len(dense) - 1) // 64 + 1) * 64
    spread = untouched(len(dense) * step, dtype=t.dtype).as_strided(dense.shape, (step, *dense.stride()[1:]))
    return spread.copy_(dense).movedim(0, axis)


@each(ENTRIES)
def test_strides_beyond_32_bits(entry, strict_backend):
    expected = Expected(entry, sample := first_sample(entry), torch.float32)
    with route("own"):
        for axis in (0, 1, -2, -1):
            expected.check(map_tensors(functools.partial(far_apart, axis=axis), sample), strict_backend.on_gpu)


def test_a_cache_of_more_than_2_31_elements(strict_backend):
    rows = BEYOND // 128
    k_cache, v_cache, (k, v) = (
        untouched(1, rows, 2, 64),
        untouched(1, rows, 2, 64),
        torch.randn(2, 1, 20, 2, 64).bfloat16(),
    )
    bt.kv_cache_append(k, v, k_cache, v_cache, rows - 20)
    assert torch.equal(k_cache[:, -20:], k) and torch.equal(v_cache[:, -20:], v)
    for queries in (1, 13):
        q = torch.randn(1, queries, 4, 64)
        found = bt.flash_attention_decode(q, k_cache, v_cache, rows, window=8)
        assert_close(found, bt.flash_attention_decode(q, k, v, 20, window=8))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_a_table_of_more_than_2_31_elements(strict_backend, index_dtype):
    rows, new = BEYOND // 34, torch.randn(2, 64)
    indices = torch.tensor([rows - 1, 1], dtype=index_dtype)
    table, blocks = untouched(rows, 64), untouched(rows, 68, dtype=torch.uint8)
    bt.scatter_rows_(table, indices, new)
    blocks[indices] = bt.gguf_quantize(new, "Q8_0")
    assert torch.equal(table[indices], new.bfloat16())
    assert torch.equal(bt.embedding_lookup(table, indices), new.bfloat16())
    assert torch.equal(bt.gguf_embedding(blocks, "Q8_0", indices), bt.gguf_dequantize(blocks[indices], "Q8_0"))


WEIGHT = torch.linspace(-1, 1, 3 * 512).view(3, 512)
ROW_BY_ROW = {
    "gelu": bt.gelu,
    "add": lambda x: bt.add(x, WEIGHT[0].bfloat16()),
    "swiglu": bt.swiglu,
    "rms_norm": bt.rms_norm,
    "layer_norm": bt.layer_norm,
    "softmax": bt.softmax,
    "sum_rows": bt.sum_rows,
    "argmax_rows": bt.argmax_rows,
    "linear": lambda x: bt.linear(x, WEIGHT),
    "rope_apply": lambda x: bt.rope_apply(x.view(-1, 1, 4, 128), WEIGHT[:1, :64], WEIGHT[1:2, :64]),
    "pad2d": lambda x: bt.pad2d(x.view(-1, 2, 16, 16), 1, "reflect"),
    "downsample_avg_2x": lambda x: bt.downsample_avg_2x(x.view(-1, 2, 16, 16)),
    "snake": lambda x: bt.snake(x.view(-1, 2, 256), WEIGHT[2, :2]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_an_activation_of_more_than_2_31_elements(name):
    """It needs about 6 GB."""
    x, ends = untouched(BEYOND // 512, 512), torch.randn(32, 512).bfloat16()
    x[:16], x[-16:] = ends.chunk(2)
    found = ROW_BY_ROW[name](x)
    assert_close(torch.cat([found[:16], found[-16:]]), ROW_BY_ROW[name](ends))
