"""What `make demo` runs: SmolLM2 if it can be fetched, and otherwise a random model beside plain PyTorch.

It uses the GPU if the pack has kernels for one.
"""

import sys
import time
from collections.abc import Callable
from types import SimpleNamespace

import generate
import llama
import torch
import torch.nn.functional as F
from torch import Tensor

import brotensor_torch as bt


def choose_device() -> torch.device:
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if gpu is None:
        return torch.device("cpu")
    if bt.op_info("rms_norm").kernels.get(gpu.type) == "kernel":
        return gpu
    print(f"The pack was built without {gpu.type} kernels, so this runs on the CPU.", file=sys.stderr)
    return torch.device("cpu")


def random_weights(layers: int, width: int, kv_width: int, hidden: int, vocabulary: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width), "model.norm": (width,)}
    for i in range(layers):
        parts = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        parts |= {f"self_attn.{p}_proj": (kv_width if p in "kv" else width, width) for p in "qkvo"}
        parts |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in parts.items()}
    noise = {name: torch.randn(shape, generator=generator) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    return {f"{name}.weight": t + 1 if t.dim() == 1 else t for name, t in noise.items()}


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def _rope(x: Tensor, cos: Tensor, sin: Tensor, *_: object) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, :, None], sin[:, :, None]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, start: Tensor) -> None:
    rows = slice(int(start), int(start) + k.shape[1])
    k_cache[:, rows], v_cache[:, rows] = k, v


def _attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *_: object) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k_cache[:, : int(lengths)], v_cache[:, : int(lengths)]))
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True).transpose(1, 2)


PLAIN_PYTORCH = SimpleNamespace(
    embedding_lookup=lambda table, tokens: F.embedding(tokens, table),
    add_rms_norm=_add_rms_norm,
    linear=F.linear,
    rope_apply=_rope,
    kv_cache_append=_append,
    flash_attention_decode=_attend,
    swiglu=lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
)


@torch.inference_mode()
def decode(model: llama.Llama, step: Callable[..., Tensor], tokens: Tensor) -> tuple[Tensor, float]:
    """The logits after each token, and the tokens per second."""
    cache, began = model.new_cache(len(tokens)), time.perf_counter()
    steps = enumerate(tokens.to(model.device))
    logits = torch.cat([step(token.view(1, 1).clone(), token.new_tensor([i]), cache) for i, token in steps]).cpu()
    return logits, len(tokens) / (time.perf_counter() - began)


def compare_on_a_random_model(device: torch.device) -> None:
    sizes = {"num_hidden_layers": 6, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = llama.Config.parse({"model_type": "llama", **sizes})
    weights = random_weights(layers=6, width=512, kv_width=128, hidden=1536, vocabulary=8192)
    weights = {name: t.to(device) for name, t in weights.items()}
    ours, plain = llama.Llama(config, dict(weights)), llama.Llama(config, dict(weights), PLAIN_PYTORCH)
    compiled = torch.compile(ours, fullgraph=True, dynamic=False)
    tokens = torch.randint(8192, (128,), generator=torch.Generator().manual_seed(1))
    print(f"Compiling a random 6-layer model for {device}...", flush=True)
    runs = [(decode(ours, compiled, tokens), decode(plain, plain, tokens)) for _ in range(2)]
    (logits, speed), (expected, plain_speed) = runs[-1]
    print(f"brotensor, compiled  {speed:7.1f} tokens/s")
    print(f"plain PyTorch        {plain_speed:7.1f} tokens/s")
    print(f"speed-up {speed / plain_speed:.2f}x; largest error in the logits {(logits - expected).abs().max():.1e}")


def main() -> None:
    device = choose_device()
    try:
        folder = generate.fetch(generate.DEFAULT_MODEL)
    except Exception as error:  # the hub's client and its HTTP library share no narrower base
        reason = (str(error) or type(error).__name__).splitlines()[0]
        print(f"No network: {generate.DEFAULT_MODEL} could not be fetched ({reason})", file=sys.stderr)
        compare_on_a_random_model(device)
    else:
        prompt = "Explain in a few sentences why the sky is blue."
        print(f"{generate.DEFAULT_MODEL} on {device}\n> {prompt}\n", flush=True)
        generate.main(["--model", str(folder), "--chat", "--prompt", prompt, "--device", str(device)])


if __name__ == "__main__":
    main()
