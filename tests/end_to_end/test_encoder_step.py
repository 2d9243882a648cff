"""An encoder's layers as fused calls, and `skip_padding`."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers

import brotensor_torch as bt
from tests.support.models import (
    assert_near,
    assert_same_gradients,
    decoder,
    graph_breaks,
    ops_of,
    padded_batch,
    patched,
    shaken,
)
from tests.support.processes import ROOT

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {"vocab_size": 120, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.15}
TEXTS = dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet", "clip_text_model", "siglip_text_model"), TEXT)
TEXTS["modernbert"] = TEXT | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}
IMAGES = {
    kind: {"image_size": 32, "patch_size": 8} for kind in ("vit", "dinov2", "clip_vision_model", "siglip_vision_model")
}
FUSED = "brotensor::fused_linear"


def encoder(kind="bert", attention=None, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | (TEXTS | IMAGES)[kind] | options)
    if kind == "siglip_text_model":
        return shaken(transformers.SiglipTextModel(type(config)(**config.to_dict(), attn_implementation=attention)))
    return shaken(transformers.AutoModel.from_config(config, attn_implementation=attention))


def skipping(model):
    bt.patch(ours := copy.deepcopy(model), skip_padding=True)
    return ours


def at_real_tokens(model, inputs):
    return model(**inputs)[0][inputs["attention_mask"].bool()]


def rows_multiplied(call):
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    return {event.input_shapes[0][0] * event.input_shapes[0][1] for event in profile.events() if event.name == FUSED}


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("kind", TEXTS)
@torch.no_grad()
def test_texts(kind, attention):
    theirs = encoder(kind, attention)
    ours, faster = patched(theirs), skipping(theirs)
    holed = padded_batch("right")
    holed["attention_mask"][0, 3:7] = 0
    for inputs in (padded_batch("right"), padded_batch("left"), holed, padded_batch(lengths=[5, 5])):
        assert_near(at_real_tokens(ours, inputs), expected := at_real_tokens(theirs, inputs))
        assert_near(at_real_tokens(faster, inputs), expected)
        assert rows_multiplied(lambda inputs=inputs: faster(**inputs)) == {inputs["attention_mask"].sum().item()}
    # Without the option, padded positions hold what they did.
    assert_near(ours(**(inputs := padded_batch("right", (19, 17))))[0], theirs(**inputs)[0])


@pytest.mark.parametrize(("kind", "options"), [*((kind, {}) for kind in IMAGES), ("dinov2", {"use_swiglu_ffn": True})])
@torch.no_grad()
def test_images(kind, options):
    theirs, pixels = encoder(kind, **options), torch.randn(2, 3, 32, 32)
    ours = patched(theirs)
    assert_near(ours(pixels)[0], theirs(pixels)[0])
    assert rows_multiplied(lambda: ours(pixels)) == {2 * ours(pixels)[0].shape[1]}


@torch.no_grad()
def test_a_layer_is_seven_calls():
    ours = patched(encoder())
    with torch.profiler.profile() as profile:
        ours.encoder.layer[0](torch.randn(1, 5, 64))
    called = [
        event.name for event in profile.events() if event.cpu_parent is None and event.name.startswith("brotensor")
    ]
    assert called == [
        f"brotensor::{name}"
        for name in [
            "fused_linear",
            "flash_attention",
            "fused_linear",
            "layer_norm",
            "fused_linear",
            "fused_linear",
            "layer_norm",
        ]
    ]


def _hook(layer):
    layer.attention.self.key.register_forward_hook(lambda module, inputs, output: output * 2)


def _own_forward(layer):
    layer.intermediate.forward = layer.intermediate.dense.forward


CHANGES = {
    "a hook": _hook,
    "a forward": _own_forward,
    "a scale": lambda layer: setattr(layer.attention.self, "scaling", 2.0),
    "an eps": lambda layer: setattr(layer.output.LayerNorm, "eps", 0.5),
    "an activation": lambda layer: setattr(layer.intermediate, "intermediate_act_fn", torch.nn.Tanh()),
    "a weight": lambda layer: setattr(layer.output.dense, "weight", torch.nn.Parameter(layer.output.dense.weight * 2)),
    "no bias": lambda layer: setattr(layer.output.dense, "bias", None),
    "packing": lambda layer: bt.quantize_(layer, "Q8_0"),
    "dropout": lambda layer: (layer.output.dropout.train(), setattr(layer.output.dropout, "p", 1.0)),
    "causality": lambda layer: setattr(layer.attention.self, "is_causal", True),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_after_the_first_call_is_noticed(change):
    theirs, ids = encoder(), torch.arange(1, 9)[None]
    before = (ours := patched(theirs))(ids)[0]
    for model in (ours, theirs):
        CHANGES[change](model.encoder.layer[0])
    assert_near(ours(ids)[0], theirs(ids)[0])
    assert not torch.equal(ours(ids)[0], before)


@torch.no_grad()
def test_adapters_hidden_states_and_a_removed_hook():
    theirs, ids = encoder(), torch.arange(1, 9)[None]
    ours = patched(theirs)
    assert_near(*(torch.stack(model(ids, output_hidden_states=True).hidden_states) for model in (ours, theirs)))
    for layer in ours.encoder.layer:
        layer.output.register_forward_pre_hook(lambda *_: None).remove()
    assert FUSED in ops_of(lambda: ours(ids))
    for model in (ours, theirs):
        torch.manual_seed(0)
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["value"], init_lora_weights=False))
    assert_near(ours(ids)[0], theirs(ids)[0])


def test_it_keeps_no_weight_alive():
    ours = patched(encoder())
    with torch.no_grad():
        ours(torch.arange(1, 9)[None])
    layer, weight = weakref.ref(ours.encoder.layer[0]), weakref.ref(ours.encoder.layer[0].output.dense.weight)
    bt.quantize_(ours, "Q8_0", skip="embeddings")
    gc.collect()
    assert weight() is None
    del ours
    gc.collect()
    assert layer() is None


def test_skipping_padding_trains_compiles_and_is_undone():
    theirs, inputs = encoder(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).train(), padded_batch("right")
    ours = skipping(theirs)
    for model in (ours, theirs):
        at_real_tokens(model, inputs).sin().sum().backward()
    assert_same_gradients(ours, theirs)
    assert rows_multiplied(lambda: ours(**inputs)) == {31}
    breaks, found = graph_breaks(ours, **inputs)
    assert breaks == 0
    assert_near(found[0][0], theirs(**inputs)[0][0])
    bt.patch(ours)
    with torch.no_grad():
        assert rows_multiplied(lambda: ours(**inputs)) == {57}


def test_skip_padding_is_refused_without_an_encoder():
    with pytest.raises(
        ValueError, match="patch: skip_padding needs an encoder's layers, and LlamaForCausalLM has none"
    ):
        bt.patch(decoder(), skip_padding=True)


def test_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    try:
        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    texts = ["A short one.", "Kernels that are fused read their operands once, and so save time.", "Why?"]
    expected = model.encode(texts, convert_to_tensor=True)
    for skip_padding in (False, True):
        bt.patch(model, skip_padding=skip_padding)
        assert FUSED in ops_of(lambda: model.encode(texts))
        torch.testing.assert_close(model.encode(texts, convert_to_tensor=True), expected, rtol=0, atol=1e-5)

    sentences = (ROOT / "tests/prose.txt").read_text(encoding="utf-8").split(". ")[:24]
    expected = model.encode(sentences, convert_to_tensor=True)
    bt.quantize_(model[0].auto_model.encoder, "int8", int8_activations=True)
    assert torch.cosine_similarity(model.encode(sentences, convert_to_tensor=True), expected).mean() > 0.995
