"""Patched Whisper, T5, SAM and U-Nets beside their unpatched selves."""

import copy
import shutil
import subprocess

import pytest
import torch
import transcribe
import transformers

import brotensor_torch as bt
from tests.support.encoders import CASES, of_unet, sam
from tests.support.models import (
    assert_near,
    assert_same_gradients,
    checkpointed,
    graph_breaks,
    ops_of,
    patched,
    pretrained,
    shaken,
    unet,
)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_outputs_and_gradients(name, checkpointing):
    make, inputs, wanted = CASES[name]
    theirs, inputs = make().train(), inputs()
    ours = patched(theirs)
    assert ops_of(lambda: ours(**inputs)) >= {f"brotensor::{op}" for op in wanted.split()}
    if checkpointing:
        checkpointed(ours)
    mine, other = ours(**inputs)[0], theirs(**inputs)[0]
    assert_near(mine, other)
    (mine + other).backward(torch.randn_like(other))
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("name", ["gated t5", "whisper", "sam", "unet with a mask"])
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_bfloat16_is_no_further_from_the_truth(name, autocast):
    exact, dtype = CASES[name][0]().bfloat16().float(), torch.float32 if autocast else torch.bfloat16
    theirs = copy.deepcopy(exact).to(dtype)
    ours, errors = patched(theirs), torch.zeros(2)
    for _ in range(2 if "unet" in name else 30):  # a small model's error varies from one input to the next
        truth = exact(**(inputs := CASES[name][1]()))[0]
        inputs = {k: t.to(dtype) if torch.is_tensor(t) and t.is_floating_point() else t for k, t in inputs.items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            mine, other = ours(**inputs)[0], theirs(**inputs)[0]
        errors += torch.stack([(mine - truth).norm(), (other - truth).norm()])
    assert mine.dtype == other.dtype and errors[0] <= 1.2 * errors[1]


@pytest.mark.parametrize("name", ["gated t5", "whisper", "sam", "unet"])
@torch.no_grad()
def test_no_graph_break_is_added(name):
    theirs, inputs = CASES[name][0](), CASES[name][1]()
    breaks, mine = graph_breaks(patched(theirs), **inputs)
    assert breaks == 0 or breaks <= graph_breaks(theirs, **inputs)[0]  # torch 2.11 cannot trace Whisper's own cache
    assert_near(mine[0], theirs(**inputs)[0])


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_eager_model_still_returns_its_attention_weights(name):
    theirs, inputs = CASES[name][0](attn_implementation="eager"), CASES[name][1]()
    mine, other = (model(**inputs, output_attentions=True) for model in (patched(theirs), theirs))
    for kind in ("encoder_attentions", "decoder_attentions", "cross_attentions"):
        assert_near(torch.stack(mine[kind]), torch.stack(other[kind]))


def test_an_eager_sam_keeps_its_attention():
    assert "it returns its weights" in bt.patch(sam(attn_implementation="eager")).left["vision_encoder.layers.0.attn"]


def test_sam_takes_our_attention_by_name():
    theirs, ours, pixels = sam(), sam(attn_implementation="brotensor"), torch.randn(1, 3, 40, 40)
    ours.load_state_dict(theirs.state_dict())
    assert "brotensor::rel_pos_attention" in ops_of(lambda: assert_near(ours(pixels)[0], theirs(pixels)[0]))


def test_sam_still_resizes_its_tables_for_another_grid():
    theirs, x = sam(), torch.randn(1, 6, 5, 32)
    assert_near(patched(theirs).vision_encoder.layers[1](x), theirs.vision_encoder.layers[1](x))


def test_an_attention_processor_that_is_set_later_is_used():
    from diffusers.models.attention_processor import AttnProcessor

    ours, inputs = patched(unet()), of_unet()
    ours.set_attn_processor(AttnProcessor())
    assert "brotensor::flash_attention" not in ops_of(lambda: ours(**inputs))
    assert "its processor is AttnProcessor" in bt.patch(ours).left.values()


def test_an_unconditional_unet_and_an_autoencoder():
    from diffusers import AutoencoderKL, UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    x = torch.randn(1, 3, 8, 8)
    for theirs, more in [
        (UNet2DModel(block_out_channels=(32, 64), layers_per_block=1, **blocks), [3]),
        (AutoencoderKL(block_out_channels=(288,)), []),
    ]:
        assert_near(patched(shaken(theirs))(x, *more)[0], theirs(x, *more)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_t5_small(dtype):
    """In float16, some of its layers stay float32."""
    theirs = pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small", padding_side="left")
    texts = ["translate English to German: The house is wonderful.", "translate English to French: Thank you."]
    ours, inputs = patched(theirs), tokenizer(texts, padding=True, return_tensors="pt")
    other = theirs.generate(**inputs, max_new_tokens=12)
    assert tokenizer.decode(other[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
    for cache in ("dynamic", "static"):
        assert torch.equal(ours.generate(**inputs, max_new_tokens=12, cache_implementation=cache), other)
    if dtype == torch.float32:
        mine, other = (model(**inputs, labels=other[:, 1:].contiguous()) for model in (ours, theirs))
        assert_near(mine.logits, other.logits)
        (mine.loss + other.loss).backward()
        assert_same_gradients(ours, theirs)


def test_whisper_tiny(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng, which makes the speech, is not installed")
    theirs = pretrained(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / "a.wav", "Good morning."], check=True)
    samples = transcribe.read_audio(tmp_path / "a.wav").numpy()
    ours, inputs = patched(theirs), processor(samples, sampling_rate=16000, return_tensors="pt")
    other = theirs.generate(**inputs, language="en")
    assert "morning" in processor.decode(other[0])
    for cache in ("dynamic", "static"):
        assert torch.equal(ours.generate(**inputs, language="en", cache_implementation=cache), other)

    mine, other = (model(**inputs, labels=other) for model in (ours, theirs))
    assert_near(mine.logits, other.logits, 1e-4)
    (mine.loss + other.loss).backward()
    assert_same_gradients(ours, theirs, 1e-3)
    # These come from the attention weights.
    mine, other = (model.generate(**inputs, language="en", return_token_timestamps=True) for model in (ours, theirs))
    assert torch.equal(mine["token_timestamps"], other["token_timestamps"])


@pytest.mark.parametrize("layers", [slice(1, 3), pytest.param(slice(12), marks=pytest.mark.slow)], ids=["two", "all"])
@torch.no_grad()
def test_sam_vit_base(layers):
    """Its second layer has windows, and its third is global."""
    theirs = pretrained(transformers.SamModel, "facebook/sam-vit-base")
    theirs.vision_encoder.layers = theirs.vision_encoder.layers[layers]
    pixels = torch.nn.functional.interpolate(torch.randn(1, 3, 8, 8), 1024, mode="bicubic")
    points = torch.tensor([[[[300.0, 500.0]], [[800.0, 100.0]]]])
    mine, other = (model(pixels, input_points=points) for model in (patched(theirs), theirs))
    assert_near(mine.pred_masks, other.pred_masks, 3e-4)  # the peer's is 7e-5 from float64's, and ours 3e-5
    assert_near(mine.iou_scores, other.iou_scores, 1e-4)
