"""`patch` on diffusion transformers, and on a whole pipeline."""

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend

import brotensor_torch as bt
from tests.support.models import assert_near, assert_same_gradients, graph_breaks, ops_of, patched, shaken

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}


def flux(batch):
    sizes = {"in_channels": 8, "num_single_layers": 1, "joint_attention_dim": 24, "pooled_projection_dim": 12}
    model = diffusers.FluxTransformer2DModel(**HEADS, **sizes, axes_dims_rope=(4, 6, 6))
    inputs = {"hidden_states": torch.randn(batch, 9, 8), "pooled_projections": torch.randn(batch, 12)}
    return model, inputs | {"img_ids": torch.randn(9, 3), "txt_ids": torch.randn(5, 3)}


def stable_diffusion_3(batch):
    sizes = {"sample_size": 8, "in_channels": 4, "joint_attention_dim": 24, "caption_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(
        **HEADS, **sizes, pooled_projection_dim=12, qk_norm="rms_norm", dual_attention_layers=(0,)
    )
    return model, {"hidden_states": torch.randn(batch, 4, 8, 8), "pooled_projections": torch.randn(batch, 12)}


def wan(batch):
    model = diffusers.WanTransformer3DModel(**HEADS, in_channels=4, text_dim=24, ffn_dim=48, freq_dim=16)
    return model, {"hidden_states": torch.randn(batch, 4, 2, 4, 6)}


def qwen_image(batch):
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS, in_channels=8, joint_attention_dim=24, axes_dims_rope=(4, 6, 6)
    )
    mask = torch.arange(5) < torch.tensor([[4], [5]])[:batch]
    return model, {
        "hidden_states": torch.randn(batch, 12, 8),
        "img_shapes": [(1, 3, 4)] * batch,
        "encoder_hidden_states_mask": mask,
    }


def made(make, batch=2):
    model, inputs = make(batch)
    return shaken(model), inputs | {"encoder_hidden_states": torch.randn(batch, 5, 24), "timestep": torch.rand(batch)}


each_model = pytest.mark.parametrize("make", [flux, stable_diffusion_3, wan, qwen_image])


@each_model
@pytest.mark.parametrize("batch", [1, 2])
def test_results_and_gradients(make, batch):
    theirs, inputs = made(make, batch)
    ours = patched(theirs)
    with torch.no_grad():
        assert_near(ours(**inputs).sample, theirs(**inputs).sample)
        ran = ops_of(lambda: ours(**inputs))
    wanted = {"flash_attention", "rms_norm", "layer_norm"} | (
        {"rope_apply"} if make is not stable_diffusion_3 else set()
    )
    assert {f"brotensor::{name}" for name in wanted} | {"aten::addcmul"} <= ran
    assert ("brotensor::modulate" in ran or batch == 1) and "aten::scaled_dot_product_attention" not in ran
    for model in (ours, theirs):
        model(**inputs).sample.square().sum().backward()
    assert_same_gradients(ours, theirs)


@each_model
@torch.no_grad()
def test_bfloat16(make):
    exact, inputs = made(make)
    ours, expected = patched(exact).type(torch.bfloat16), exact(**inputs).sample
    half = {
        name: t.bfloat16() if ("states" in name and t.is_floating_point()) or "pooled" in name else t
        for name, t in inputs.items()
    }
    found = ours(**half).sample
    assert found.dtype == torch.bfloat16
    assert_near(found.float(), expected, 0.05)


@each_model
@torch.no_grad()
def test_float64(make):
    theirs, inputs = made(make)
    inputs = {name: t.double() if torch.is_tensor(t) and t.is_floating_point() else t for name, t in inputs.items()}
    assert_near(patched(theirs.double())(**inputs).sample, theirs(**inputs).sample)


@pytest.mark.parametrize("make", [flux, wan])
def test_it_compiles_to_one_graph(make):
    theirs, inputs = made(make)
    breaks, found = graph_breaks(patched(theirs), **inputs)
    assert breaks == 0
    assert_near(found.sample, theirs(**inputs).sample)


def test_an_attention_backend_that_the_user_chose_stays():
    theirs, inputs = made(flux)
    ours = patched(theirs)
    with attention_backend("_native_math"):
        assert "brotensor::flash_attention" not in ops_of(lambda: ours(**inputs))
    assert "brotensor::flash_attention" in ops_of(lambda: ours(**inputs))


def test_a_pipeline():
    model = diffusers.UNet2DModel(
        8, block_out_channels=(32, 32), down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2
    )
    pipeline = diffusers.DDIMPipeline(shaken(model), diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def image():
        return torch.from_numpy(
            pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images
        )

    expected, report = image(), bt.patch(pipeline, skip="unet.conv_in")
    assert report.swapped["unet.conv_out"] == "conv2d" and report.left["unet.conv_in"] == "it is in skip"
    assert_near(image(), expected, 1e-3)
    bt.unpatch(pipeline)
    assert not any(name.startswith("brotensor") for name in ops_of(image))
