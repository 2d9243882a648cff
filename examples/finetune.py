"""Trains LoRA adapters on a language model whose weights stay packed."""

import argparse
import codecs
import os
import sys
import time
from pathlib import Path
from typing import Any

import generate
import llama
import torch
from torch import Tensor
from tqdm import tqdm

import brotensor_torch as bt

MANUAL = Path(__file__).resolve().parent.parent / "docs"


def check_positive(parser: argparse.ArgumentParser, args: argparse.Namespace, *names: str) -> None:
    for name in names:
        if not 0 < getattr(args, name) < torch.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {getattr(args, name)}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=generate.DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--text", type=Path, nargs="+", help="files to learn, in UTF-8 or UTF-16 (default: this project's manual)")
    add("--qtype", default="Q8_0", help="a GGUF type or int8 (default: %(default)s)")
    add("--rank", type=int, default=8, help="(default: %(default)s)")
    add("--steps", type=int, default=60, help="(default: %(default)s)")
    add("--batch", type=int, default=2, help="sequences a step (default: %(default)s)")
    add("--tokens", type=int, default=128, help="of a sequence (default: %(default)s)")
    add("--learning-rate", type=float, default=1e-3, help="(default: %(default)s)")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    add("--device", default="cpu", help="(default: %(default)s)")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="torch.compile each layer")
    add("--out", type=Path, help="a safetensors file to write the adapters to")
    args = parser.parse_args(argv)
    check_positive(parser, args, "rank", "steps", "batch", "tokens", "learning_rate")
    if args.out and (args.out.is_dir() or not os.access(args.out.parent, os.W_OK)):
        parser.error(f"--out must be a file in a folder that can be written, got {args.out}")
    generate.check_seed_and_device(parser, args)
    return args


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8, nor UTF-16 with a byte order mark: {error.reason} at {error.start}")
    if "\0" in text:
        sys.exit(f"error: {path} is not UTF-8, nor UTF-16 with a byte order mark: it holds a null character")
    return text.replace("\r\n", "\n")


def read_texts(paths: list[Path] | None) -> str:
    return "\n\n".join(map(read_text, paths or sorted(MANUAL.glob("*.md"))))


def open_model(args: argparse.Namespace) -> tuple[Any, Any]:
    """The model with its layers packed and an adapter on each projection, and its tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = generate.fetch(args.model)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    bt.quantize_(model, args.qtype)
    for layer in model.model.layers:
        for name, module in list(layer.named_modules()):
            if isinstance(module, torch.nn.Linear):
                layer.set_submodule(name, bt.nn.LoRALinear(module, args.rank, alpha=2 * args.rank))
        if args.compile:
            layer.compile(fullgraph=True)  # the layers are alike, so they share one compiled graph
    # Or the first layer, whose input wants no gradient, would need a graph of its own.
    model.enable_input_require_grads()
    return model.to(args.device), AutoTokenizer.from_pretrained(folder)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    text = read_texts(args.text)
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    torch.manual_seed(args.seed)
    try:
        model, tokenizer = open_model(args)
    except (llama.UnsupportedModel, OSError, ValueError, SafetensorError) as error:
        sys.exit(f"error: cannot train {args.model}: {error}")
    corpus = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=args.device)
    if len(corpus) <= args.tokens:
        sys.exit(f"error: the text has {len(corpus)} tokens, and --tokens {args.tokens} needs more than {args.tokens}")
    windows = corpus.unfold(0, args.tokens + 1, 1)

    def draw() -> Tensor:
        return windows[torch.randint(len(windows), (args.batch,))]

    def loss_of(batch: Tensor) -> Tensor:
        logits = model(batch[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    adapters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimiser, probes = torch.optim.AdamW(adapters.values(), args.learning_rate), [draw() for _ in range(4)]

    def probed() -> float:
        """With gradients enabled, so that the training graph serves."""
        return sum(loss_of(batch).item() for batch in probes) / len(probes)

    count = sum(p.numel() for p in adapters.values())
    print(f"{count:,} trainable values on {args.qtype}" + "; compiling..." * args.compile, file=sys.stderr)
    before, began = probed(), time.perf_counter()
    for _ in (bar := tqdm(range(args.steps), unit="step")):
        loss = loss_of(draw())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.3f}")
    speed = args.steps * args.batch * args.tokens / (time.perf_counter() - began)
    print(f"loss {before:.3f} before, {probed():.3f} after, on four fixed batches of the text; {speed:.0f} tokens/s")
    if args.out:
        save_file({name: p.detach() for name, p in adapters.items()}, args.out, {"alpha": str(2 * args.rank)})


if __name__ == "__main__":
    main()
