"""Small random T5s, Whispers, SAMs and U-Nets, with inputs."""

import torch
import transformers

from tests.support.models import padded_batch, shaken, unet


def t5(**options):
    sizes = {"vocab_size": 120, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0, **options)
    return shaken(transformers.T5ForConditionalGeneration(config))


def whisper(**options):
    sizes = {"vocab_size": 120, "num_mel_bins": 8, "d_model": 32, "max_source_positions": 20, "init_std": 0.2}
    sizes |= {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 2), ("ffn_dim", 48)]}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2, **options)
    return shaken(transformers.WhisperForConditionalGeneration(config))


def sam(**options):
    sizes = {"hidden_size": 32, "output_channels": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 48}
    sizes |= {"image_size": 40, "patch_size": 4, "window_size": 4, "global_attn_indexes": [1], "initializer_range": 0.1}
    return shaken(transformers.SamVisionModel(transformers.SamVisionConfig(**sizes, **options)))


def of_unet():
    return {"sample": torch.randn(2, 4, 12, 8), "timestep": 10, "encoder_hidden_states": torch.randn(2, 5, 24)}


def of_t5():
    return padded_batch() | {"decoder_input_ids": torch.randint(1, 100, (3, 6)), "use_cache": False}


def of_whisper():
    ids, mask = padded_batch("right", (7, 4)).values()
    return {"input_features": torch.randn(2, 8, 40), "decoder_input_ids": ids, "decoder_attention_mask": mask}


# A model, its inputs, and some ops that it must then run.
CASES = {
    "t5": (t5, of_t5, "linear rms_norm flash_attention"),
    "gated t5": (lambda: t5(feed_forward_proj="gated-gelu"), of_t5, "gelu"),
    "whisper": (whisper, of_whisper, "linear layer_norm flash_attention"),
    "sam": (sam, lambda: {"pixel_values": torch.randn(2, 3, 40, 40)}, "rel_pos_attention layer_norm conv2d"),
    "unet": (unet, of_unet, "conv2d group_norm flash_attention geglu_exact upsample_nearest_2x layer_norm linear"),
    "unet with a mask": (
        lambda: unet(use_linear_projection=True, resnet_out_scale_factor=1.5, resnet_skip_time_act=True),
        lambda: of_unet() | {"encoder_attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])},
        "flash_attention",
    ),
    "unet of odd size": (
        lambda: unet(resnet_time_scale_shift="scale_shift"),
        lambda: of_unet() | {"sample": torch.randn(2, 4, 9, 7).to(memory_format=torch.channels_last)},
        "group_norm",
    ),
}
