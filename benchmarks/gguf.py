"""`python -m benchmarks.gguf FILE...`: prefill and decode from GGUF files, beside llama.cpp.

The peer is llama-cpp-python, which pip compiles for the machine. It is not among the project's requirements.
"""

import argparse
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import brotensor_torch

from . import (
    machines,
    models,  # noqa: F401  (puts examples/ on the path)
)
from .__main__ import HEADER, row
from .roofline import least_seconds
from .timing import OURS, Result, summarise

PROMPT_TOKENS, NEW_TOKENS = 256, 64
CPU = torch.device("cpu")


def _timed(tokens: Iterator[int]) -> tuple[float, float]:
    """Seconds per token of the prefill, and of the decoding after it."""
    began = time.perf_counter()
    times = [time.perf_counter() for _ in tokens]
    return (times[0] - began) / PROMPT_TOKENS, (times[-1] - times[0]) / NEW_TOKENS


def run(path: Path, rounds: int) -> list[Result]:
    import llama
    import llama_cpp
    import llama_gguf
    import numpy

    file, threads = brotensor_torch.read_gguf(path), torch.get_num_threads()
    model = llama_gguf.load(file, torch.float32, CPU, int8_activations=True)
    text = (Path(__file__).parent.parent / "tests/prose.txt").read_text(encoding="utf-8")
    prompt = llama_gguf.tokenizer(file.metadata)(text)["input_ids"][:PROMPT_TOKENS]
    options = {"n_ctx": 512, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    peers = {
        name: llama_cpp.Llama(str(path), flash_attn=flash, **options)
        for name, flash in (("llama.cpp", False), ("llama.cpp flash", True))
    }

    def logits_of(peer: llama_cpp.Llama) -> numpy.ndarray:
        return numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(peer.ctx, -1), (peer.n_vocab(),))

    def theirs(peer: llama_cpp.Llama, count: int) -> Iterator[int]:
        peer.reset()
        tokens = prompt
        for _ in range(count):
            peer.eval(tokens)
            tokens = [int(logits_of(peer).argmax())]
            yield tokens[0]

    with torch.inference_mode():
        expected = model(torch.tensor([prompt]), torch.zeros(1, dtype=torch.int64), model.new_cache(PROMPT_TOKENS))[0]
    for name, peer in peers.items():
        list(theirs(peer, 1))
        if (agreement := numpy.corrcoef(expected, logits_of(peer))[0, 1]) < 0.99:
            raise AssertionError(f"{path}: {name}'s logits have a correlation of only {agreement:.3f} with ours")

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in (OURS, *peers)}
    for _ in range(rounds):
        times[OURS].append(_timed(llama.generate(model, prompt, NEW_TOKENS + 1, temperature=0.0)))
        for name, peer in peers.items():
            times[name].append(_timed(theirs(peer, NEW_TOKENS + 1)))
    traffic = sum(t.nbytes for t in tree_leaves([model.head, model.layers]) if isinstance(t, torch.Tensor))
    limits = {"prefill": 0.0, "decode": least_seconds(traffic, 0, torch.float32, CPU)}
    return [
        summarise(
            phase, "a token", path.stem, torch.float32, {name: [t[i] for t in ts] for name, ts in times.items()}, least
        )
        for i, (phase, least) in enumerate(limits.items())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    machines.add_option(parser)
    args = parser.parse_args()
    if args.rounds < 2 or args.threads < 1:
        parser.error(f"--rounds must be at least 2 and --threads at least 1, got {args.rounds} and {args.threads}")
    torch.set_num_threads(args.threads)
    print(HEADER)
    for path in args.files:
        results = run(path, args.rounds)
        print(*map(row, results), sep="\n", flush=True)
        machines.publish(args.machine, "cases", map(dataclasses.asdict, results))


if __name__ == "__main__":
    main()
