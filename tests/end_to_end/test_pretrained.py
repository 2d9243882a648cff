"""Packed models through `save_pretrained` and `from_pretrained`, of transformers and diffusers."""

import copy
import json
import pickle
import sys

import pytest
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import brotensor_torch as bt
from benchmarks import loading
from tests.support.models import assert_near, graph_breaks, ops_of, unet
from tests.support.processes import python
from tests.support.quantised import IDS, MODELS, logits, packed_layers, with_adapters

pytestmark = pytest.mark.filterwarnings("ignore:(quantize_|from_pretrained)")
EVERY_MODEL = pytest.mark.parametrize("name", MODELS)
TIED = pytest.mark.parametrize("name", ["tied llama", "gemma 2", "gpt-2", "t5", "bert"])


def assert_same_model(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(ours), logits(theirs))


def reloaded(model, folder, **options):
    model.save_pretrained(folder, **options)
    again, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return again


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


@EVERY_MODEL
@pytest.mark.parametrize(("qtype", "shard"), [("Q4_0", "1GB"), ("int8", "2KB")])
def test_it_is_packed_in_memory_or_as_it_loads_and_comes_back_the_same(name, qtype, shard, tmp_path):
    (floats := MODELS[name]()).save_pretrained(tmp_path / "float")
    options = {"int8_activations": qtype != "int8"}
    model = bt.quantize_(copy.deepcopy(floats), qtype, **options)
    loaded, report = type(model).from_pretrained(
        tmp_path / "float", quantization_config=bt.BrotensorConfig(qtype, **options), output_loading_info=True
    )
    assert not any(report.values())
    again = reloaded(loaded, tmp_path / "a", max_shard_size=shard)
    for other in (loaded, again, reloaded(model, tmp_path / "b"), reloaded(again, tmp_path / "c")):
        assert_same_model(other, model)
        assert is_tied(other) == is_tied(floats) and other.num_parameters() == floats.num_parameters()
        assert other.num_parameters(exclude_embeddings=True) == floats.num_parameters(exclude_embeddings=True)
    assert (tmp_path / "a/model.safetensors.index.json").exists() == (shard == "2KB")
    assert_same_model(pickle.loads(pickle.dumps(again)), model)
    assert not hasattr(model.config, "quantization_config")


@TIED
def test_tied_blocks_are_stored_once_and_never_expanded(name, tmp_path):
    model = bt.quantize_(MODELS[name](), "Q8_0")
    assert "brotensor::gguf_dequantize" not in ops_of(lambda: logits(reloaded(model, tmp_path)))
    stored = load_file(tmp_path / "model.safetensors")
    assert sum(key.endswith(".packed") and len(t) == 40 for key, t in stored.items()) == 1


@pytest.mark.parametrize("name", ["llama", "tied llama", "gemma 2", "gpt-2"])
@pytest.mark.parametrize("size", [36, 48])
def test_tying_changes_nothing_and_resizing_keeps_the_rows(name, size, tmp_path):
    model = bt.quantize_(floats := MODELS[name](), "Q8_0", tables=True)
    expected, layers, tied = logits(model), packed_layers(model), is_tied(floats)
    model.tie_weights()
    assert packed_layers(model) == layers and torch.equal(logits(model), expected)
    model.resize_token_embeddings(size, mean_resizing=False)
    for one in (model, reloaded(model, tmp_path)):
        assert is_tied(one) == tied and logits(one).shape[-1] == size
        assert_near(logits(one)[..., :36], expected[..., :36])


@pytest.mark.parametrize("name", ["gemma 2", "t5"])
def test_it_compiles_in_one_graph(name):
    model = bt.quantize_(MODELS[name](), "Q8_0")
    with torch.no_grad():
        breaks, result = graph_breaks(model, IDS, use_cache=False, **{"decoder_input_ids": IDS} if name == "t5" else {})
    assert breaks == 0
    assert_near(result.logits, logits(model))


def by_hand(model):
    model.lm_head = bt.nn.PackedLinear.from_float(model.lm_head, "Q5_0")
    model.lm_head.bias = nn.Parameter(torch.randn(40))  # which transformers' model does not have


def mixed(model):
    bt.quantize_(model.model.layers[0].mlp, "Q4_1", int8_activations=True)
    bt.quantize_(model, "int8", skip=["lm_head"])
    model.model.layers[0].self_attn.q_proj.weight.data.mul_(2)


def with_lora(model):
    mlp = bt.quantize_(model, "Q4_0", skip=["model.layers.0.mlp.up_proj"]).model.layers[0].mlp
    for parent, name in ((mlp, "up_proj"), (mlp, "down_proj"), (model, "lm_head")):
        setattr(parent, name, bt.nn.LoRALinear(getattr(parent, name), 2, alpha=5))
        nn.init.normal_(getattr(parent, name).up)


@pytest.mark.parametrize("change", [by_hand, mixed, with_lora, lambda model: bt.quantize_(model.model, "Q4_0")])
@pytest.mark.parametrize("name", ["llama", "tied llama"])
def test_it_comes_back_however_it_came_by_our_layers(name, change, tmp_path):
    change(model := MODELS[name]())
    assert_same_model(reloaded(model, tmp_path), model)


def test_an_inner_model_and_a_model_with_another_head_get_the_packed_layers(tmp_path):
    model = bt.quantize_(MODELS["tied llama"](), "Q4_0")
    model.save_pretrained(tmp_path / "outer")
    model.model.save_pretrained(tmp_path / "inner")
    expected = model.model(IDS).last_hidden_state
    for folder in (tmp_path / "outer", tmp_path / "inner"):
        assert torch.equal(AutoModel.from_pretrained(folder)(IDS).last_hidden_state, expected)
        classifier = AutoModelForSequenceClassification.from_pretrained(folder)
        assert torch.equal(classifier.model(IDS).last_hidden_state, expected) and classifier.score.weight.requires_grad
        whole = AutoModelForCausalLM.from_pretrained(folder)
        assert_near(logits(reloaded(whole, tmp_path / "again")), logits(model))


def test_a_head_that_the_checkpoint_lacks_or_that_is_skipped_stays_float(tmp_path):
    MODELS["llama"]().save_pretrained(tmp_path)
    config = bt.BrotensorConfig("Q8_0", skip=["model.layers.0.mlp"], tables=True)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    assert type(model.score) is type(model.model.layers[0].mlp.up_proj) is nn.Linear and model.score.weight.any()
    assert len(packed_layers(model)) == 5


def test_a_checkpoint_whose_tied_weights_differ_keeps_both(tmp_path):
    (model := MODELS["llama"]()).save_pretrained(tmp_path)
    config = bt.BrotensorConfig("Q8_0")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, tie_word_embeddings=True)
    assert_same_model(loaded, bt.quantize_(model, "Q8_0", tables=True))


@pytest.mark.parametrize("name", ["tied llama", "t5"])
def test_half_precision_keeps_float32_scales_and_float32_layers(name, tmp_path):
    MODELS[name]().save_pretrained(tmp_path)
    kind, config = type(MODELS[name]()), bt.BrotensorConfig("int8")
    model = kind.from_pretrained(tmp_path, quantization_config=config, dtype=torch.float16)
    assert_same_model(again := reloaded(model, tmp_path / "packed"), model)
    wide = {key for key, layer in packed_layers(again).items() if layer.weight.dtype == torch.float32}
    assert wide == {key for key in packed_layers(model) if key.endswith(".wo")}


def test_dequantize_gives_a_float_model(tmp_path):
    packed = bt.quantize_(MODELS["tied llama"](), "Q4_0")
    model = reloaded(packed, tmp_path).dequantize()
    assert is_tied(model) and not packed_layers(model) and not hasattr(model.config, "quantization_config")
    assert_near(logits(model), logits(packed))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_device_map_may_offload(is_packed, tmp_path):
    packed = bt.quantize_(copy.deepcopy(floats := MODELS["tied llama"]()), "Q4_0")
    (packed if is_packed else floats).save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.0": "disk"}, "offload_folder": tmp_path / "offloaded"}
    options |= {} if is_packed else {"quantization_config": bt.BrotensorConfig("Q4_0")}
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path, **options)), logits(packed))


def test_a_state_dict_that_is_passed_is_what_is_saved(tmp_path):
    model, other = (bt.quantize_(MODELS["tied llama"](), "Q8_0") for _ in range(2))
    loaded = reloaded(model, tmp_path)
    assert_same_model(reloaded(loaded, tmp_path / "other", state_dict=other.state_dict()), other)
    model.load_state_dict(load_file(tmp_path / "other/model.safetensors"), strict=False)
    assert_same_model(model, other)


def float_with_a_bias(model):
    model.lm_head.bias = nn.Parameter(torch.ones(40))
    model.lm_head.weight.data.mul_(2)


def wrapped(model):
    model.lm_head = nn.Sequential(model.lm_head)


@pytest.mark.parametrize(
    ("change", "options", "error", "complaint"),
    [
        (wrapped, {}, NotImplementedError, "could not load lm_head.0, since LlamaForCausalLM has no Linear"),
        (float_with_a_bias, {}, NotImplementedError, "would drop lm_head.bias"),
        (with_adapters, {}, NotImplementedError, "could not load .*q_proj.base_layer"),
        (lambda model: setattr(model.config, "vocab_size", 9), {}, NotImplementedError, r"of shape \[40, 32\]"),
        (lambda model: None, {"save_original_format": True}, ValueError, "save_original_format must be False"),
    ],
)
def test_what_would_not_load_is_not_saved(change, options, error, complaint, tmp_path):
    change(model := bt.quantize_(MODELS["llama"](), "Q8_0"))
    with pytest.raises(error, match=complaint):
        model.save_pretrained(tmp_path / "saved", **options)
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda state, config: state.pop("lm_head.packed"), "the checkpoint lacks lm_head.packed"),
        (lambda state, config: state["lm_head.format"][0].fill_(2), "version 2, from a newer"),
        (lambda state, config: config["layers"]["lm_head"].update(qtype="Q4_0"), "lm_head.packed"),
        (lambda state, config: config.update(rotation="hadamard"), "the key 'rotation' is unknown"),
        (lambda state, config: config["layers"].clear(), "describes no saved layer"),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_its_cause(damage, complaint, tmp_path):
    bt.quantize_(MODELS["llama"](), "Q8_0").save_pretrained(tmp_path)
    state = {key: t.clone() for key, t in load_file(tmp_path / "model.safetensors").items()}
    config = json.loads((tmp_path / "config.json").read_text())
    damage(state, config["quantization_config"])
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=complaint):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_state_dict_in_place_of_files_is_checked_too(tmp_path):
    (model := bt.quantize_(MODELS["llama"](), "Q8_0")).save_pretrained(tmp_path)
    config, state = transformers.AutoConfig.from_pretrained(tmp_path), load_file(tmp_path / "model.safetensors")
    assert_same_model(type(model).from_pretrained(None, config=config, state_dict=state), model)
    del state["lm_head.packed"]
    with pytest.raises(ValueError, match=r"the checkpoint lacks lm_head\.packed"):
        type(model).from_pretrained(None, config=config, state_dict=state)


def test_bad_options_and_weights_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"BrotensorConfig: qtype must be one of .*, got 'Q4_K_M'"):
        bt.BrotensorConfig("Q4_K_M")
    model = MODELS["llama"]()
    model.lm_head.weight.data[1, 1] = 1e7
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="from_pretrained: skip must name modules of the model, got 'head'"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=bt.BrotensorConfig("Q4_0", skip="head"))
    with pytest.raises(ValueError, match=r"from_pretrained: lm_head: Q4_0 cannot hold .* 1e\+07"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=bt.BrotensorConfig("Q4_0"))


def test_loading_raises_until_the_pack_is_imported(tmp_path):
    bt.quantize_(MODELS["tied llama"](), "Q8_0").save_pretrained(tmp_path / "packed")
    adapted = MODELS["llama"]()
    adapted.lm_head = bt.nn.LoRALinear(adapted.lm_head, 2)
    adapted.save_pretrained(tmp_path / "adapted")
    code = f"""
import pathlib, transformers
load, folders = transformers.AutoModelForCausalLM.from_pretrained, sorted(pathlib.Path({str(tmp_path)!r}).iterdir())
for folder in folders:
    try:
        load(folder)
    except RuntimeError:
        print("raised")
import brotensor_torch
print(*(type(load(folder).lm_head).__name__ for folder in folders))
"""
    assert python(code)[-4:] == ["raised", "raised", "LoRALinear", "PackedLinear"]


@pytest.mark.parametrize("name", ["tied llama", "gemma 2", "t5"])
def test_patch_works_before_and_after(name, tmp_path):
    floats = MODELS[name]()
    plain, before = bt.quantize_(copy.deepcopy(floats), "Q8_0"), copy.deepcopy(floats)
    bt.patch(before)
    bt.quantize_(before, "Q8_0")
    report = bt.patch(after := copy.deepcopy(plain))
    assert not report.left.keys() & packed_layers(after).keys()
    for model in (before, after):
        assert_near(logits(model), logits(plain))
        assert_same_model(reloaded(model, tmp_path), plain)
        bt.unpatch(model)
        assert_same_model(model, plain)


class OnTheHub(nn.Sequential, PyTorchModelHubMixin):
    def __init__(self, qtype=None):
        super().__init__(bt.nn.PackedLinear(32, 4, qtype) if qtype else nn.Linear(32, 4))


def test_the_hubs_mixin_loads_packed_layers_or_raises(tmp_path):
    model, x = bt.quantize_(OnTheHub(), "Q8_0"), torch.randn(32)
    model.save_pretrained(tmp_path)
    assert torch.equal(OnTheHub.from_pretrained(tmp_path, qtype="Q8_0")(x), model(x))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        OnTheHub.from_pretrained(tmp_path)


def denoised(model):
    generator = torch.Generator().manual_seed(0)
    x, text = (torch.randn(shape, generator=generator).to(model.dtype) for shape in ((1, 4, 8, 8), (1, 3, 32)))
    with torch.no_grad():
        return model(x, 5, text).sample


@pytest.mark.parametrize(
    ("qtype", "dtype", "options"),
    [("Q4_0", torch.float32, {"safe_serialization": False}), ("int8", torch.bfloat16, {"max_shard_size": "200KB"})],
)
def test_a_diffusers_model(qtype, dtype, options, tmp_path):
    floats = unet(block_out_channels=(32, 32), cross_attention_dim=32).to(dtype)
    floats.save_pretrained(tmp_path / "float")
    load, model = type(floats).from_pretrained, bt.quantize_(copy.deepcopy(floats), qtype)
    loaded = load(tmp_path / "float", quantization_config=bt.BrotensorConfig(qtype), torch_dtype=dtype)
    for index, one in enumerate((model, loaded)):
        one.save_pretrained(tmp_path / str(index), **options)
        again, report = load(tmp_path / str(index), torch_dtype=dtype, output_loading_info=True)
        assert not any(report.values()) and again.num_parameters() == floats.num_parameters()
        assert packed_layers(again).keys() == packed_layers(model).keys() != set()
        assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(denoised(again), denoised(model))
    assert "quantization_config" not in model.config
    assert not packed_layers(again.dequantize())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_packing_as_it_loads_never_holds_the_float_model():
    sizes = {"vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12}
    found = loading.measure("Q4_K", loading.LLAMA_1B | sizes)
    assert found.packed <= found.peak <= found.packed + 2 * found.largest < found.checkpoint / 2
