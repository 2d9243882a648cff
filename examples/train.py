"""Trains a small transformer, made of the pack's ops, to predict the next byte of a text."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import finetune
import generate
import torch
from torch import Tensor
from tqdm import tqdm

import brotensor_torch as bt


def _matrix(rows: int, columns: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(bt.xavier_init(torch.empty(rows, columns)))


class Block(torch.nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.gains = torch.nn.Parameter(torch.ones(2, width))
        self.qkv, self.out = _matrix(3 * width, width), _matrix(width, width)
        self.gate_up, self.down = _matrix(6 * width, width), _matrix(width, 3 * width)

    def forward(self, x: Tensor, ops: Any) -> Tensor:
        q, k, v = ops.linear(ops.rms_norm(x, self.gains[0]), self.qkv).unflatten(2, (3, self.heads, -1)).unbind(2)
        attended = ops.flash_attention(ops.rope(q), ops.rope(k), v, causal=True)
        normed, x = ops.add_rms_norm(ops.linear(attended.flatten(2), self.out), x, self.gains[1])
        return ops.add(x, ops.linear(ops.swiglu(ops.linear(normed, self.gate_up)), self.down))


class Transformer(torch.nn.Module):
    """`ops` is the package, or anything that has the same functions."""

    def __init__(self, width: int, heads: int, layers: int, ops: Any = bt) -> None:
        super().__init__()
        self.ops = ops
        self.embedding, self.head = torch.nn.Parameter(bt.randn_truncated((256, width))), _matrix(256, width)
        self.blocks = torch.nn.ModuleList(Block(width, heads) for _ in range(layers))

    def forward(self, batch: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `[B, L + 1]` but the first."""
        ops = self.ops
        x = ops.embedding_lookup(self.embedding, batch[:, :-1])
        for block in self.blocks:
            x = block(x, ops)
        losses = ops.softmax_xent(ops.linear(ops.layer_norm(x), self.head), batch[:, 1:]).flatten()
        return ops.div(ops.sum_rows(losses), losses.shape[0])


def train(
    loss_of: Callable[[Tensor], Tensor], optimiser: torch.optim.Optimizer, batches: Tensor, rate: float
) -> Iterator[float]:
    """Takes a step on each batch, and yields its loss."""
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=len(batches) + 1, pct_start=0.15)
    for batch in batches:
        loss = loss_of(batch)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield loss.item()


def plot(losses: list[float], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7, 4), layout="constrained")).subplots()
    axes.plot(range(1, len(losses) + 1), [loss / math.log(2) for loss in losses])
    axes.set(xlabel="step", ylabel="loss, in bits a byte", ylim=(0, None))
    axes.grid(alpha=0.3)
    figure.savefig(path)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, nargs="+", help="files to learn, in UTF-8 or UTF-16 (default: this project's manual)")
    sizes = {"steps": 200, "batch": 16, "tokens": 128, "width": 128, "heads": 4, "layers": 2}
    for name, default in sizes.items():
        add(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    add("--learning-rate", type=float, default=5e-3, help="at its peak (default: %(default)s)")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    add("--device", default="cpu", help="(default: %(default)s)")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="torch.compile(fullgraph=True)")
    add("--autocast", action=argparse.BooleanOptionalAction, default=True, help="to bfloat16")
    add("--plot", type=Path, default=Path("loss.png"), help="a PNG, SVG or PDF file (default: %(default)s)")
    args = parser.parse_args(argv)
    finetune.check_positive(parser, args, *sizes, "learning_rate")
    if args.width % (2 * args.heads) or args.width > 256 * args.heads:
        parser.error(f"--width must give {args.heads} heads of an even size up to 256, got {args.width}")
    if args.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(args.plot.parent, os.W_OK):
        parser.error(f"--plot must be a PNG, SVG or PDF file in a folder that can be written, got {args.plot}")
    generate.check_seed_and_device(parser, args)
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    corpus = torch.tensor(list(finetune.read_texts(args.text).encode()), dtype=torch.int32)
    if len(corpus) <= args.tokens:
        sys.exit(f"error: the text has {len(corpus)} bytes, and --tokens {args.tokens} needs more than {args.tokens}")
    torch.manual_seed(args.seed)
    windows = corpus.unfold(0, args.tokens + 1, 1)
    batches = windows[torch.randint(len(windows), (args.steps, args.batch))].to(args.device)
    model = Transformer(args.width, args.heads, args.layers).to(args.device)

    def loss_of(batch: Tensor) -> Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16, args.autocast):
            return model(batch)

    step = torch.compile(loss_of, fullgraph=True) if args.compile else loss_of
    steps, losses = train(step, bt.optim.AdamW(model.parameters()), batches, args.learning_rate), []
    for loss in (bar := tqdm(steps, total=args.steps, unit="step")):
        losses.append(loss)
        bar.set_postfix(loss=f"{loss:.3f}")
    plot(losses, args.plot)
    print(f"loss {losses[0]:.3f} at first, {losses[-1]:.3f} at last; plotted in {args.plot}")


if __name__ == "__main__":
    main()
