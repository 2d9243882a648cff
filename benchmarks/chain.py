"""Five pointwise ops under torch.compile, beside the same five in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

import brotensor_torch as bt
from brotensor_torch._testing.entry import Make

from .roofline import least_seconds
from .timing import OURS, Result, interleave, summarise

NAME = "chain mul, add, silu, clamp, tanh float32"


def _ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return bt.tanh(bt.clamp(bt.silu(bt.add(bt.mul(x, weight), bias)), -0.2, 2.0))


def _plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(x * weight + bias).clamp(-0.2, 2.0).tanh()


def run(device: torch.device, rounds: int) -> Result:
    torch.compiler.reset()
    make = Make(torch.float32, device)
    arguments = make(1024, 1024), make(1024), make(1024)
    ours, plain = (torch.compile(f, fullgraph=True, dynamic=False) for f in (_ours, _plain))
    torch.testing.assert_close(ours(*arguments), plain(*arguments))
    times = interleave({OURS: lambda: ours(*arguments), "compiled": lambda: plain(*arguments)}, device, rounds)
    least = least_seconds(2 * arguments[0].nbytes, 0, torch.float32, device)
    return summarise("five ops, compiled", "1024×1024", "a million elements", torch.float32, times, least)
