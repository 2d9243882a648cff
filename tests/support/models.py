"""Small random models of transformers and diffusers, and what their tests share."""

import copy

import pytest
import torch
import torch._dynamo.testing
import transformers
from torch.testing import assert_close

import brotensor_torch as bt

SMALL = {"vocab_size": 120, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
SMALL |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"use_sliding_window": True, **_SLIDING},
    "qwen3": {"use_sliding_window": True, **_SLIDING},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9, **_SLIDING},
    "gemma3_text": {"query_pre_attn_scalar": 9, **_SLIDING},
    "mistral": {"sliding_window": 6},
    "phi3": {
        "sliding_window": 6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75},
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    },
}


def shaken(model):
    """Norms start as ones and biases as zeros, which would hide their being dropped."""
    for parameter in model.parameters():
        if parameter.dim() == 1 or not parameter.any():
            parameter.detach().add_(torch.randn_like(parameter) * 0.2)
    return model.eval()


def decoder(kind="llama", attn_implementation=None, **options):
    config = transformers.AutoConfig.for_model(kind, **SMALL | DECODERS.get(kind, {}) | options)
    if kind == "gemma2" and config.attn_logit_softcapping:  # older releases default to "sdpa", which ignores the cap
        attn_implementation = attn_implementation or "eager"
    model = shaken(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a state that lasts
            parameter.detach().uniform_(-4, -2)
    return model


def unet(**options):
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "block_out_channels": (48, 64)}
    blocks |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "layers_per_block": 1, "norm_num_groups": 8}
    return shaken(UNet2DConditionModel(**blocks | {"cross_attention_dim": 24, "attention_head_dim": 2} | options))


def pretrained(kind, name, **options):
    try:
        return kind.from_pretrained(name, **{"dtype": torch.float32} | options)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")


def patched(model):
    ours = copy.deepcopy(model)
    bt.patch(ours)
    return ours


def padded_batch(side="left", lengths=(19, 11, 1)):
    ids = torch.randint(1, SMALL["vocab_size"], (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def assert_near(ours, theirs, share=2e-5, what=""):
    """Within a share of the largest value."""
    limit = share * theirs.abs().max().item()
    assert_close(ours, theirs, rtol=0, atol=limit, msg=lambda text: f"{what}: {text}")


def assert_same_gradients(ours, theirs, share=1e-4):
    """A gradient that is 0 but for rounding, such as a key bias's, is judged beside the others."""
    typical = torch.stack([p.grad.abs().max() for p in theirs.parameters() if p.grad is not None]).median()
    for (name, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (mine.grad is None) == (other.grad is None), name
        if other.grad is not None:
            assert (mine.grad - other.grad).abs().max() <= share * max(other.grad.abs().max(), typical), name


def ops_of(call):
    """The names of the ops that a call runs, ours and ATen's."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name() for event in profile.profiler.kineto_results.events()}


def graph_breaks(model, *args, **kwargs):
    """How many times its graph breaks, and its result."""
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    result = torch.compile(model, backend=counter)(*args, **kwargs)
    return counter.frame_count - 1, result


def greedy(model, inputs, count=14, **options):
    """The tokens, and the logits that chose them."""
    out = model.generate(
        **inputs, do_sample=False, max_new_tokens=count, output_logits=True, return_dict_in_generate=True, **options
    )
    return out.sequences, torch.stack(out.logits)


def checkpointed(model, *options):
    """Turns activation checkpointing on. Later releases of transformers have renamed the method."""
    names = "activation_checkpointing_enable", "gradient_checkpointing_enable", "enable_gradient_checkpointing"
    next(getattr(model, name) for name in names if hasattr(model, name))(*options)
