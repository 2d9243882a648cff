"""Streams text from a Llama-family model, running on brotensor's kernels."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama
import torch

import brotensor_torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def check_seed_and_device(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.seed is not None and not -(2**63) <= args.seed < 2**64:
        parser.error(f"--seed must fit in 64 bits, got {args.seed}")
    try:
        torch.zeros(1, device=args.device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {args.device} cannot be used: {str(error).splitlines()[0]}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face name, a folder or a GGUF file (default: %(default)s)")
    add("--prompt", default="The three most useful things to know about compilers are", help="used as typed")
    add("--chat", action="store_true", help="put the prompt in the model's chat template")
    add("--max-new-tokens", type=int, default=128, help="(default: %(default)s)")
    add("--temperature", type=float, help="0 is greedy (default: 0, or 1 with --top-k or --top-p)")
    add("--top-k", type=int, help="keep only the k best tokens")
    add("--top-p", type=float, help="keep only the best tokens whose probability reaches p")
    add("--seed", type=int, help="makes sampling repeatable")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="(default: the checkpoint's; for GGUF, as in load_gguf)",
    )
    add("--exact", action="store_true", help="do not round activations to int8 for a GGUF file's packed weights")
    add("--device", default="cpu", help="(default: %(default)s)")
    add("--compile", action="store_true", help="run the model under torch.compile(fullgraph=True)")
    add("--ignore-eos", action="store_true", help="go on past the end-of-text token")
    add("--json", action="store_true", help="print one object with the tokens, the text and the speeds")
    args = parser.parse_args(argv)

    if args.temperature is None:
        args.temperature = 0.0 if args.top_k is None and args.top_p is None else 1.0
    args.sampling = {
        "temperature": args.temperature,
        "top_k": args.top_k or 0,
        "top_p": 1.0 if args.top_p is None else args.top_p,
    }
    if args.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be at least 1, got {args.max_new_tokens}")
    try:
        brotensor_torch.sample_logits(torch.zeros(1), **args.sampling)
    except RuntimeError as error:
        parser.error(str(error).splitlines()[0])
    check_seed_and_device(parser, args)
    return args


def fetch(model: str) -> Path:
    """The model's folder. From the hub, the weights are fetched only if the configuration is one that can be run."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith((".", "/", "~")) or model.lower().endswith(".gguf"):
        raise FileNotFoundError("there is no such file or folder")
    from huggingface_hub import hf_hub_download, snapshot_download

    llama.Config.parse(json.loads(Path(hf_hub_download(model, "config.json")).read_bytes()))
    return Path(
        snapshot_download(model, allow_patterns=["*.json", "model*.safetensors", "*.txt", "*.jinja", "tokenizer.model"])
    )


def stop_tokens(folder: Path, tokenizer: Any) -> set[int]:
    stops = {tokenizer.eos_token_id}
    for path in (folder / "config.json", folder / "generation_config.json"):
        listed = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        stops.update(listed if isinstance(listed, list) else [listed])
    return stops - {None}


def open_model(args: argparse.Namespace) -> tuple[llama.Llama, Any, set[int]]:
    """The model, its tokenizer, and the tokens that end a text."""
    dtype, device = args.dtype and getattr(torch, args.dtype), torch.device(args.device)
    if Path(args.model).is_file():
        tokenizer = brotensor_torch.load_gguf_tokenizer(args.model)
        model, stops = llama.load_gguf(Path(args.model), dtype, device, int8_activations=not args.exact)
        return model, tokenizer, stops
    from transformers import AutoTokenizer

    folder = fetch(args.model)
    model, tokenizer = llama.load(folder, dtype, device), AutoTokenizer.from_pretrained(folder)
    return model, tokenizer, stop_tokens(folder, tokenizer)


def encode(args: argparse.Namespace, tokenizer: Any, model: llama.Llama) -> list[int]:
    if not args.chat:
        prompt = tokenizer(args.prompt)["input_ids"]
    elif tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": args.prompt}], add_generation_prompt=True)[
            "input_ids"
        ]
    else:
        sys.exit(f"error: --chat needs a chat template, and {args.model} has none")
    if not prompt:
        sys.exit(f"error: --prompt must hold at least one token, got {args.prompt!r}")
    if len(prompt) + args.max_new_tokens > model.config.positions:
        sys.exit(
            f"error: the prompt's {len(prompt)} tokens and --max-new-tokens {args.max_new_tokens} "
            f"exceed the model's {model.config.positions} positions"
        )
    return prompt


def streamer(tokenizer: Any, prompt: list[int]) -> Callable[[list[int], bool], None]:
    """Prints what the tokens add to the text. A character may take several tokens, and waits for its last."""
    context = prompt[-4:]  # some tokenizers drop a space at the start
    shown = len(tokenizer.decode(context, skip_special_tokens=True))

    def show(tokens: list[int], final: bool) -> None:
        nonlocal shown
        text = tokenizer.decode(context + tokens, skip_special_tokens=True)
        text = text if final else text.rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[shown:], end="\n" if final else "", flush=True)
        shown = max(shown, len(text))

    return show


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    from safetensors import SafetensorError

    try:
        model, tokenizer, stops = open_model(args)
    except KeyError as error:
        sys.exit(f"error: cannot run {args.model}: its configuration has no {error}")
    except (llama.UnsupportedModel, OSError, ValueError, SafetensorError) as error:
        sys.exit(f"error: cannot run {args.model}: {error}")
    prompt = encode(args, tokenizer, model)

    step = torch.compile(model, fullgraph=True, dynamic=False) if args.compile else None

    # A prefill and a decode step of the same shapes, so that compiling and paging in are not timed.
    if args.compile:
        print("compiling...", file=sys.stderr)
    for _ in zip(range(2), llama.generate(model, prompt, args.max_new_tokens, step), strict=False):
        pass

    torch.seed() if args.seed is None else torch.manual_seed(args.seed)
    show = None if args.json else streamer(tokenizer, prompt)
    if show and not args.chat:
        print(args.prompt, end="", flush=True)
    tokens: list[int] = []
    seconds: list[float] = []
    began = time.perf_counter()
    for token in llama.generate(model, prompt, args.max_new_tokens, step, **args.sampling):
        seconds.append(time.perf_counter() - began)
        tokens.append(token)
        if token in stops and not args.ignore_eos:
            break
        if show:
            show(tokens, False)
        began = time.perf_counter()

    prefill = len(prompt) / seconds[0]
    decode = (len(tokens) - 1) / sum(seconds[1:]) if len(tokens) > 1 else None
    if show:
        show(tokens, True)
        print(
            f"\nprefill {prefill:.0f} tokens/s" + (f", decode {decode:.1f} tokens/s" if decode else ""), file=sys.stderr
        )
    else:
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        print(
            json.dumps({"tokens": tokens, "text": text, "prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode})
        )


if __name__ == "__main__":
    main()
