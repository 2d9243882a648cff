"""Many calls, for the tests of threads, forks and leaks."""

import torch

import brotensor_torch as bt
from brotensor_torch._testing.entry import Make
from tests.support.table import ENTRIES, first_sample, results_and_gradients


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


def everything():
    """Each op's results and gradients."""
    return [t for entry in ENTRIES for t in results_and_gradients(entry, first_sample(entry))]
