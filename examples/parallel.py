"""Trains a Llama block with its heads, features and sequence split among the ranks.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/parallel.py
"""

import argparse
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import PrepareModuleInput, SequenceParallel, parallelize_module

import brotensor_torch as bt
from brotensor_torch.distributed import ColwiseParallel, RowwiseParallel


class Attention(torch.nn.Module):
    def __init__(self, width: int, heads: int, key_heads: int) -> None:
        super().__init__()
        self.head = width // heads
        self.q, self.k, self.v = (torch.nn.Linear(width, n * self.head) for n in (heads, key_heads, key_heads))
        self.out = torch.nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, self.head)) for layer in (self.q, self.k, self.v))
        return self.out(bt.flash_attention(bt.rope(q), bt.rope(k), v, causal=True).flatten(-2))


class FeedForward(torch.nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(bt.swiglu(self.gate(x), self.up(x)))


class Block(torch.nn.Module):
    """Nothing in it knows about ranks."""

    def __init__(self, width: int = 128, heads: int = 8, key_heads: int = 4, hidden: int = 256) -> None:
        super().__init__()
        self.attention_norm, self.attention = bt.nn.RMSNorm(width), Attention(width, heads, key_heads)
        self.mlp_norm, self.mlp = bt.nn.RMSNorm(width), FeedForward(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = bt.add(x, self.attention(self.attention_norm(x)))
        return bt.add(x, self.mlp(self.mlp_norm(x)))


def parallelize(block: Block, mesh: DeviceMesh) -> None:
    """The block then takes and returns DTensors that are split along the sequence."""
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    columns = ColwiseParallel(use_local_output=False)
    rows = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    plan = {"*_norm": SequenceParallel(), "attention": gather, "mlp": gather}
    plan |= {
        "attention.[qkv]": columns,
        "attention.out": rows,
        "mlp.gate": columns,
        "mlp.up": columns,
        "mlp.down": rows,
    }
    parallelize_module(block, mesh, plan)


def train(mesh: DeviceMesh, arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--qtype", help="pack the weights, as in Q8_0 or int8; the norms and biases still train")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    block = Block().to(mesh.device_type)
    if options.qtype:
        bt.quantize_(block, options.qtype)
    parallelize(block, mesh)
    optimiser = bt.optim.AdamW(block.parameters(), lr=3e-3)
    x = distribute_tensor(torch.randn(2, 16, 128), mesh, [Shard(1)])

    for step in range(options.steps):
        with CommDebugMode() as collectives:
            y = block(x)
        loss = (y - x.tanh()).square().mean().full_tensor()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if mesh.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}, {collectives.get_total_counts()} collectives in the forward")


if __name__ == "__main__":
    if "WORLD_SIZE" not in os.environ:
        raise SystemExit(f"start this with `{__doc__.splitlines()[-1]}`")
    ranks = int(os.environ["WORLD_SIZE"])
    train(
        init_device_mesh(
            "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu", (ranks,)
        )
    )
    dist.destroy_process_group()
