"""`python -m benchmarks.gguf FILE...`: prefill and decode through `load_gguf(FILE).generate`, beside llama.cpp.

The peer is llama-cpp-python, which pip compiles for the machine. It is not among the project's requirements.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import brotensor_torch as bt

from . import machines
from .__main__ import HEADER, row
from .models import Clock
from .roofline import least_seconds
from .timing import OURS, Result, summarise

PROMPT_TOKENS, NEW_TOKENS = 256, 64
CPU = torch.device("cpu")

# Seconds for each token of the prompt, and for each step after it.
Times = tuple[float, float]


def _timed(generate: Callable[[Clock], object]) -> Times:
    """The prefill lasts from the call to the first token."""
    began, clock = time.perf_counter(), Clock()
    generate(clock)
    return (clock.times[-NEW_TOKENS - 1] - began) / PROMPT_TOKENS, clock.seconds_per_token(NEW_TOKENS)


def _ours(model: Any, prompt: list[int], batch: int) -> Callable[[Clock], object]:
    ids = torch.tensor([prompt] * batch)
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS + 1, "eos_token_id": None}
    return lambda clock: model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)


def _logits_of(peer: Any) -> Any:
    import llama_cpp
    import numpy

    return numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(peer.ctx, -1), (peer.n_vocab(),))


def _theirs(peer: Any, prompt: list[int]) -> Callable[[Clock], object]:
    def generate(clock: Clock) -> None:
        peer.reset()
        tokens = prompt
        for _ in range(NEW_TOKENS + 1):
            peer.eval(tokens)
            clock.put(tokens := [int(_logits_of(peer).argmax())])

    return generate


def run(path: Path, rounds: int, exact: bool, batch: int) -> list[Result]:
    import llama_cpp

    threads, model = torch.get_num_threads(), bt.load_gguf(path, int8_activations=not exact)
    text = (Path(__file__).parent.parent / "tests/prose.txt").read_text(encoding="utf-8")
    prompt = bt.load_gguf_tokenizer(path)(text)["input_ids"][:PROMPT_TOKENS]
    with torch.no_grad():
        expected = model(torch.tensor([prompt]), logits_to_keep=1).logits.flatten()

    contenders = {OURS: _ours(model, prompt, 1)}
    options = {"n_ctx": 512, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    for name, flash in (("llama.cpp", False), ("llama.cpp flash", True)):
        (peer := llama_cpp.Llama(str(path), flash_attn=flash, **options)).eval(prompt)
        if (agreement := torch.stack([expected, torch.tensor(_logits_of(peer))]).corrcoef()[0, 1]) < 0.99:
            raise AssertionError(f"{path}: {name}'s logits have a correlation of only {agreement:.3f} with ours")
        contenders[name] = _theirs(peer, prompt)
    if batch > 1:
        contenders["batch"] = _ours(model, prompt, batch)

    times: dict[str, list[Times]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, generate in contenders.items():
            times[name].append(_timed(generate))
    prefill, decode = ({name: [each[i] for each in found] for name, found in times.items()} for i in (0, 1))

    chosen = getattr(model.config, "num_experts_per_tok", 1) / getattr(model.config, "num_local_experts", 1)
    state = model.lm_head.state_dict() | model.model.layers.state_dict()
    traffic = sum(t.nbytes * (chosen if ".experts." in name else 1) for name, t in state.items())
    least, case = least_seconds(traffic, 0, torch.float32, CPU), "exact" if exact else "int8 activations"
    steps = {OURS: decode.pop("batch", []), "one sequence": decode[OURS]}
    prefill.pop("batch", None)
    results = [
        summarise("generate", f"prefill, {case}", path.stem, model.dtype, prefill, 0.0),
        summarise("generate", f"decode, {case}", path.stem, model.dtype, decode, least),
    ]
    if batch > 1:
        results.append(
            summarise("generate", f"a step of {batch} sequences, {case}", path.stem, model.dtype, steps, least)
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--exact", action="store_true", help="do not round our activations to int8")
    parser.add_argument("--batch", type=int, default=1, help="also time a step of this many sequences, beside one")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    machines.add_option(parser)
    args = parser.parse_args()
    for name, least in (("rounds", 2), ("threads", 1), ("batch", 1)):
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}, got {getattr(args, name)}")
    torch.set_num_threads(args.threads)
    print(HEADER)
    for path in args.files:
        results = run(path, args.rounds, args.exact, args.batch)
        print(*map(row, results), sep="\n", flush=True)
        machines.publish(args.machine, "cases", map(dataclasses.asdict, results))


if __name__ == "__main__":
    main()
