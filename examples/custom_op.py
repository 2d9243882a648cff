"""Defines an op by a C++ expression, and trains through it.

The first run compiles the expression, which takes a few seconds. Later runs find it in the cache.
"""

import argparse
import time
from typing import Any

import torch
from torch import Tensor

import brotensor_torch as bt


def magnitude_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Both gradients have the result's shape. The pack sums them to those of the inputs."""
    a, b = ctx.saved_tensors
    length = torch.ops.brotensor.magnitude(a, b)
    return grad * a / length, grad * b / length


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="train under torch.compile(fullgraph=True)")
    args = parser.parse_args(argv)

    began = time.perf_counter()
    magnitude = bt.register_binary_op(
        bt.BinaryOpConfig(op="magnitude", cpu="sqrt(a * a + b * b)", backward=magnitude_backward)
    )
    print(f"registered in {time.perf_counter() - began:.2f} s: {bt.op_info('magnitude').schemas[0]}")
    print("a column with a row:", magnitude(torch.tensor([[3.0], [5.0]]), torch.tensor([4.0, 12.0])).tolist())
    print("int32, as a method:", torch.tensor([3, 5], dtype=torch.int32).magnitude(12).tolist())

    # Find the heights of three lamps from their distances to points on the floor below.
    floor, heights = torch.linspace(-4, 4, 64)[:, None], torch.tensor([1.0, 2.0, 3.0])
    distances, guess = torch.hypot(floor, heights), torch.full((3,), 5.0, requires_grad=True)

    def loss(guess: Tensor) -> Tensor:
        return (magnitude(floor, guess) - distances).square().mean()

    step, optimiser = torch.compile(loss, fullgraph=True) if args.compile else loss, torch.optim.SGD([guess], lr=1.0)
    for _ in range(100):
        optimiser.zero_grad()
        step(guess).backward()
        optimiser.step()
    print("heights:", [round(height, 3) for height in guess.tolist()])


if __name__ == "__main__":
    main()
