"""SmolLM2 generates on a device, and must give the CPU's tokens."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import llama
import torch
import transformers
from generate import DEFAULT_MODEL
from torch import Tensor

import brotensor_torch as bt
from brotensor_torch._testing.compare import full_precision

# "The three most useful things to know about compilers are"
PROMPT = [504, 1296, 768, 3416, 1495, 288, 699, 563, 552, 17885, 359]
NEW_TOKENS = 4

# The logits may differ by this share of the largest. Their sums are taken in another order, through 30 layers.
TOLERANCE = 1e-4

SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "initializer_range": 1 / 24,
}


def load() -> tuple[Any, str]:
    """The model if it has been downloaded, and otherwise one of its shape."""
    options = {"dtype": torch.float32, "attn_implementation": "brotensor"}
    with contextlib.suppress(OSError):
        model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, local_files_only=True, **options)
        return model, "SmolLM2-135M"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SMOLLM2), **options)
    return model.eval(), "random weights of SmolLM2-135M's shape"


def _through_transformers(model: Any, device: torch.device) -> Tensor:
    model = copy.deepcopy(model).to(device)
    bt.patch(model)
    prompt = torch.tensor([PROMPT], device=device)
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    output = model.generate(prompt, do_sample=False, output_logits=True, return_dict_in_generate=True, **lengths)
    return torch.cat(output.logits)


def _on_the_ops(model: Any, device: torch.device) -> Tensor:
    weights = {name: t.to(device) for name, t in model.named_parameters()}
    decoder, logits = llama.Llama(llama.Config.parse(model.config.to_dict()), weights), []

    def step(*arguments: Any) -> Tensor:
        logits.append(decoder(*arguments))
        return logits[-1]

    tokens = list(llama.generate(decoder, PROMPT, NEW_TOKENS, step, temperature=0))
    assert tokens == torch.cat(logits).argmax(-1).tolist(), "sample_logits did not take the largest logits"
    return torch.cat(logits)


# Each gives the logits of every new token, and names the type that the weights are packed to first, if any.
CASES: dict[str, tuple[Callable[[Any, torch.device], Tensor], str | None]] = {
    "patched transformers model": (_through_transformers, None),
    "patched transformers model in Q4_0": (_through_transformers, "Q4_0"),
    "the examples' decoder": (_on_the_ops, None),
}


@torch.no_grad()
@full_precision()
def compare(name: str, device: torch.device, active: Callable[[], contextlib.AbstractContextManager[Any]]) -> str:
    (model, weights), (generate, qtype) = load(), CASES[name]
    if qtype:
        bt.quantize_(model, qtype)
    expected = generate(model, torch.device("cpu"))
    with active():
        found = generate(model, device).cpu()
    tokens, error = found.argmax(-1).tolist(), float((found - expected).abs().max() / expected.abs().max())
    assert tokens == expected.argmax(-1).tolist(), f"the tokens are {tokens}, not {expected.argmax(-1).tolist()}"
    assert error <= TOLERANCE, f"the logits differ from the CPU's by {error:.1e} of the largest"
    return f"{weights}: the CPU's tokens {tokens}, and its logits to {error:.0e} of the largest"
