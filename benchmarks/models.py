"""Decoding with a whole model, beside transformers' `generate`."""

import functools
import time
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import brotensor_torch

from .roofline import least_seconds
from .timing import OURS, Result, summarise

NAME = "model SmolLM2 decode bfloat16"
PROMPT_TOKENS, NEW_TOKENS = 32, 64


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def seconds_per_token(self, steps: int = NEW_TOKENS - 1) -> float:
        """Over the last so many."""
        return (self.times[-1] - self.times[-steps - 1]) / steps


def run(device: torch.device, rounds: int) -> Result:
    import generate
    import llama
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = generate.fetch(generate.DEFAULT_MODEL)
    text = "A compiler turns a program into machine code. " * 8
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"][:PROMPT_TOKENS]
    model = llama.load(folder, torch.bfloat16, device)
    peers = {
        f"transformers {name}": transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=getattr(torch, name)
        ).to(device)
        for name in ("float32", "bfloat16", "float16")
    }

    def ours() -> tuple[list[int], float]:
        clock, tokens = Clock(), []
        for token in llama.generate(model, prompt, NEW_TOKENS, temperature=0.0):
            clock.put(token)
            tokens.append(token)
        return tokens, clock.seconds_per_token()

    def theirs(peer: Any) -> tuple[list[int], float]:
        clock, ids = Clock(), torch.tensor([prompt], device=device)
        out = peer.generate(ids, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, streamer=clock)
        return out[0, PROMPT_TOKENS:].tolist(), clock.seconds_per_token()

    # Half precision may change a close choice, and everything after it: compare the first few.
    first = ours()[0][:8]
    for name, peer in peers.items():
        if theirs(peer)[0][:8] != first:
            raise AssertionError(f"{NAME}: {name} disagrees with ours")
    times: dict[str, list[float]] = {name: [] for name in (OURS, *peers)}
    for _ in range(max(rounds // 3, 2)):
        times[OURS].append(ours()[1])
        for name, peer in peers.items():
            times[name].append(theirs(peer)[1])
    traffic = sum(t.nbytes for t in tree_leaves([model.head, model.layers]) if t is not None)
    case = f"a token, {NEW_TOKENS} after {PROMPT_TOKENS}"
    return summarise(
        "decode", case, "SmolLM2-135M", torch.bfloat16, times, least_seconds(traffic, 0, torch.bfloat16, device)
    )


def patched_beside_example(dtype: torch.dtype, device: torch.device, rounds: int) -> Result:
    """What transformers' `generate` costs, once `patch` has fused the step."""
    import generate
    import llama
    import transformers

    folder = generate.fetch(generate.DEFAULT_MODEL)
    example, prompt = llama.load(folder, dtype, device), list(range(1000, 1000 + PROMPT_TOKENS))
    brotensor_torch.patch(model := transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device))
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    times: dict[str, list[float]] = {OURS: [], "the example": []}
    for _ in range(max(rounds // 3, 2)):
        model.generate(torch.tensor([prompt], device=device), streamer=(clock := Clock()), **options)
        times[OURS].append(clock.seconds_per_token())
        for token in llama.generate(example, prompt, NEW_TOKENS, temperature=0.0):
            clock.put(token)
        times["the example"].append(clock.seconds_per_token())
    traffic = sum(t.nbytes for t in model.parameters())
    return summarise(
        "generate", "decode, patched", "SmolLM2-135M", dtype, times, least_seconds(traffic, 0, dtype, device)
    )


CASES = {NAME: run} | {
    f"model SmolLM2 patched beside the example {name}": functools.partial(patched_beside_example, getattr(torch, name))
    for name in ("float32", "bfloat16")
}
