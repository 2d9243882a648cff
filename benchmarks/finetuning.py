"""Fine-tuning: a LoRA step, the head with its loss, and each sample's gradient."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import brotensor_torch as bt

from .memory import peak_bytes
from .patched import SMOLLM2, in_turns, prose_tokens, quiet_transformers
from .timing import OURS, Result, interleave, summarise

_VOCABULARY = 151936  # Qwen's


def _with_peaks(case: str, calls: dict[str, Callable[[], Any]], result: Result, device: torch.device) -> Result:
    if device.type == "cpu":
        ours, theirs = (peak_bytes(calls[name], warm=False) / 1e6 for name in (OURS, result.peer))
        result.case = f"{case}; peak of {ours:.0f} MB for {theirs:.0f}"
    return result


def lora_step(rows: int, tokens: int, fused_loss: bool, device: torch.device, rounds: int) -> Result:
    """With `fused_loss` the vocabulary is Qwen's, and the layers are checkpointed."""
    import peft

    torch.manual_seed(0)
    base = quiet_transformers().AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    if fused_loss:
        base.resize_token_embeddings(_VOCABULARY, mean_resizing=False)
        base.activation_checkpointing_enable()
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    theirs = peft.get_peft_model(base, config).to(device).train()
    ours = copy.deepcopy(theirs, {id(p): p for p in theirs.parameters()})
    bt.patch(ours, fused_loss=fused_loss)
    ids = prose_tokens(rows * tokens, device).view(rows, tokens)

    def step(model: Any) -> Tensor:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        return torch.cat([loss.detach()[None] / 10, *(t.flatten() for t in gradients)])

    calls = {OURS: functools.partial(step, ours), "unpatched": functools.partial(step, theirs)}
    case = f"a LoRA step, {rows} × {tokens} tokens" + ", 152k classes, checkpointing, fused_loss" * fused_loss
    times = in_turns(calls, 1e-3, device, rounds if tokens > 128 else 3 * rounds)
    result = summarise("patch", case, "SmolLM2-135M", torch.float32, times, 0)
    return _with_peaks(case, calls, result, device) if fused_loss else result


def head(trains: bool, device: torch.device, rounds: int) -> Result:
    """Beside the faster of torch's two ways: with all the logits, and in chunks of rows."""
    torch.manual_seed(0)
    x = torch.randn(1024, 576, device=device, requires_grad=True)
    weight = (torch.randn(_VOCABULARY, 576, device=device) / 20).requires_grad_(trains)
    target = torch.randint(_VOCABULARY, (1024,), device=device)
    losses = {
        OURS: lambda: bt.linear_softmax_xent(x, weight, target).mean(),
        "F.linear_cross_entropy": lambda: F.linear_cross_entropy(x, weight, target),
        "F.linear_cross_entropy in chunks": lambda: F.linear_cross_entropy(
            x, weight, target, options=torch.nn.LinearCrossEntropyOptions()
        ),
    }
    inputs = [x, weight] if trains else [x]
    calls = {name: lambda loss=loss: torch.autograd.grad(loss(), inputs)[0] for name, loss in losses.items()}
    case = f"1,024 tokens of 576, 152k classes, {'trained' if trains else 'frozen'} head, with the backward"
    result = summarise(
        "linear_softmax_xent", case, "Qwen's vocabulary", x.dtype, in_turns(calls, 1e-3, device, rounds), 0
    )
    return _with_peaks(case, calls, result, device)


def per_sample(device: torch.device, rounds: int) -> Result:
    transformers = quiet_transformers()
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes)).to(device)
    bt.patch(ours := copy.deepcopy(theirs))
    ids, weights = torch.randint(512, (16, 1, 64), device=device), {n: p.detach() for n, p in theirs.named_parameters()}

    def gradients(model: Any) -> Any:
        def loss(weights: Any, row: Tensor) -> Tensor:
            return torch.func.functional_call(model, weights, row, {"labels": row, "use_cache": False}).loss

        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, ids)

    calls = {OURS: functools.partial(gradients, ours), "unpatched": functools.partial(gradients, theirs)}
    case = "the gradients of each of 16 samples of 64 tokens"
    return summarise("patch", case, "a Llama of 2 layers of 128", torch.float32, interleave(calls, device, rounds), 0)


CASES: dict[str, Callable[[torch.device, int], Result]] = {
    f"finetuning LoRA {tokens} tokens": functools.partial(lora_step, 1, tokens, False) for tokens in (32, 128, 512)
}
CASES["finetuning fused_loss"] = functools.partial(lora_step, 2, 512, True)
CASES |= {f"finetuning {kind} head": functools.partial(head, kind == "trained") for kind in ("frozen", "trained")}
CASES["finetuning per-sample gradients"] = per_sample
