"""Decoding with a whole model, beside transformers' `generate`."""

import time
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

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
