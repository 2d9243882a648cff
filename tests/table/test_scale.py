"""Tensors beyond 32-bit offsets, many calls, and many callers."""

import itertools
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import brotensor_torch as bt
from brotensor_torch._testing.compare import check_sample, results, same_bits, typical
from brotensor_torch._testing.entry import Make
from tests.support.backends import route, threads
from tests.support.processes import python
from tests.table.test_table import ENTRIES, copy_of, each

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
    with route("own"):
        for axis in (0, 1, -2, -1):
            sample = next(typical(entry, Make(torch.float32)))
            sample = tree_map_only(torch.Tensor, lambda t, axis=axis: far_apart(t, axis), sample)
            check_sample(entry, sample, torch.float32, strict_backend.on_gpu)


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


def everything(entries=ENTRIES, samples=1):
    """Each op's results and gradients."""
    found = []
    for entry in entries:
        for sample in itertools.islice(entry.samples(make := Make(torch.float32)), samples):
            leaves = entry.leaves(sample := copy_of(sample))
            found += (outputs := results(entry, entry.op, sample))
            if leaves and outputs[0].is_floating_point():
                found += torch.autograd.grad(outputs[0], leaves, make(*outputs[0].shape, dtype=outputs[0].dtype))
    return [t.detach() for t in found]


def busy():
    """Calls that are large enough to be shared out between threads."""
    make = Make(torch.float32)
    x, weight, (q, k, v) = make(300, 512), make(200, 512), make(3, 2, 150, 4, 32)
    return [
        bt.linear(x, weight),
        bt.gguf_linear(x, bt.gguf_quantize(weight, "Q4_K"), "Q4_K", int8_activations=True),
        bt.layer_norm(bt.gelu(x)),
        bt.sum_cols(x),
        bt.flash_attention(q, k, v, causal=True),
        bt.gated_delta_rule(q, k, v, -make(2, 150, 4).abs(), make(2, 150, 4).sigmoid(), l2norm_qk=True)[0],
        bt.conv2d(make(1, 48, 20, 20), make(48, 48, 3, 3)),
    ]


def test_eight_python_threads_at_once():
    def work(_):
        return everything() + busy()

    with route("own"):
        alone = work(None)
        with ThreadPoolExecutor(8) as pool:
            for found in pool.map(work, range(8)):
                assert_close(found, alone, equal_nan=True)


@pytest.mark.parametrize("count", range(2, 9))
def test_up_to_eight_intra_op_threads(count):
    with route("own"):
        with threads(1):
            alone = busy()
        with threads(count):
            assert all(map(same_bits, busy(), alone))


def test_a_forked_data_loader_worker():
    """OpenMP's threads are not forked with the process that started them."""
    code = """
import torch
from tests.table.test_scale import busy
torch.set_num_threads(2)
wanted = busy()
options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
for found in torch.utils.data.DataLoader(range(2), collate_fn=lambda _: busy(), **options):
    torch.testing.assert_close(found, wanted)
    print("same")
"""
    assert python(code) == ["same", "same"]


@pytest.mark.slow
def test_memory_is_flat_over_100000_calls():
    """A leak of one empty tensor a call would come to 15 MB."""
    code = """
from processes import peak_bytes
from tests.table.test_scale import ENTRIES, everything
for _ in range(20):
    everything()
before = peak_bytes()
for _ in range(100_000 // len(ENTRIES) + 1):
    everything()
print(peak_bytes() - before)
"""
    assert int(python(code)[0]) < 3e6
