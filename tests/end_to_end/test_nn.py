"""The packed layers, and quantize_."""

import copy
import io

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import brotensor_torch as bt
from brotensor_torch._ops.quant.formats import TUNED_FORMATS, WRITABLE
from brotensor_torch.nn import PackedEmbedding, PackedLinear, _quantize


def small_model(qtype):
    return nn.Sequential(PackedEmbedding(9, 256, "Q8_0" if qtype == "int8" else qtype), PackedLinear(256, 5, qtype))


def filled_model(qtype):
    embedding = PackedEmbedding.from_float(nn.Embedding(9, 256), "Q8_0" if qtype == "int8" else qtype)
    return nn.Sequential(embedding, PackedLinear.from_float(nn.Linear(256, 5), qtype))


@pytest.mark.parametrize("qtype", WRITABLE)
def test_a_state_dict_round_trips(qtype):
    model, tokens, stream = filled_model(qtype), torch.arange(9), io.BytesIO()
    torch.save(model.state_dict(), stream)
    stream.seek(0)
    for state in (
        torch.load(stream, weights_only=True),
        safetensors.torch.load(safetensors.torch.save(model.state_dict())),
    ):
        with torch.device("meta"):
            unallocated = small_model(qtype)
        for other, assign in ((small_model(qtype), False), (unallocated, True)):
            other.load_state_dict(state, assign=assign)
            assert torch.equal(other(tokens), model(tokens))
    assert torch.equal(copy.deepcopy(model)(tokens), model(tokens))


def test_states_of_format_version_1_load():
    """These spell out what is stored, and must keep loading."""
    int8, q8 = PackedLinear(2, 1, "int8"), PackedEmbedding(1, 32, "Q8_0")
    packed, format_ = torch.tensor([[3, -4]], dtype=torch.int8), torch.tensor([1, 24, 2], dtype=torch.int32)
    int8.load_state_dict(
        {"packed": packed, "scales": torch.tensor([0.5]), "bias": torch.tensor([1.0]), "format": format_}
    )
    q8.load_state_dict(
        {
            "packed": torch.tensor([[0, 0x38, *range(32)]], dtype=torch.uint8),
            "format": torch.tensor([1, 8, 32], dtype=torch.int32),
        }
    )
    assert int8(torch.tensor([2.0, 1.0])).item() == 2
    assert torch.equal(q8(torch.tensor(0)), torch.arange(32) / 2)


@pytest.mark.parametrize(
    ("format_", "complaint"),
    [
        ([1, 2, 256], "is Q4_0 with rows of 256, but the layer is Q4_K"),
        ([2, 12, 256], "version 2, from a newer"),
        (None, "no stated format"),
    ],
)
def test_a_state_of_another_format_is_refused_and_not_loaded(format_, complaint):
    layer, state = PackedLinear(256, 5, "Q4_K"), PackedLinear.from_float(nn.Linear(256, 5), "Q4_0").state_dict()
    del state["format"]
    with pytest.raises(RuntimeError, match=complaint):
        layer.load_state_dict(state | ({"format": torch.tensor(format_)} if format_ else {}), strict=False)
    assert not layer.packed.any() and not layer.bias.any()


def test_a_change_of_dtype_leaves_the_packed_weight_alone():
    model = filled_model("int8")
    before = copy.deepcopy(model.state_dict())
    assert model.bfloat16()(torch.arange(9)).dtype == model[1].weight.dtype == torch.bfloat16
    assert all(torch.equal(t, before[name]) for name, t in model.state_dict().items() if "bias" not in name)


def test_blocks_are_wrapped_without_a_copy():
    blocks = bt.gguf_quantize(torch.randn(4, 64), "Q5_1")
    linear, embedding = PackedLinear.from_blocks(blocks, "Q5_1"), PackedEmbedding.from_blocks(blocks, "Q5_1")
    assert linear.packed.data_ptr() == embedding.packed.data_ptr() == blocks.data_ptr()
    torch.testing.assert_close(linear(torch.eye(64)).T, embedding(torch.arange(4)))
    with pytest.raises(ValueError, match="whole Q4_0 blocks"):
        PackedLinear.from_blocks(blocks, "Q4_0")


def models():
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, intermediate_size=96, tie_word_embeddings=True)
    )
    t5 = transformers.T5EncoderModel(transformers.T5Config(**sizes, d_ff=96, d_kv=32))
    encoder = nn.Sequential(nn.Embedding(64, 64), nn.TransformerEncoderLayer(64, 2, 96, batch_first=True))
    return {"llama": llama, "t5": t5, "encoder": encoder}


@pytest.mark.parametrize("qtype", ["int8", "Q8_0"])
@pytest.mark.parametrize("name", ["llama", "t5", "encoder"])
@pytest.mark.filterwarnings("ignore:quantize_")
@torch.no_grad()
def test_a_quantised_model_stays_close(name, qtype):
    model, tokens = models()[name].eval(), torch.randint(64, (1, 20))
    before = model(tokens)[0]
    assert bt.quantize_(model, qtype) is model
    assert not [layer for layer in model.modules() if isinstance(layer, nn.Linear) and type(layer) is not PackedLinear]
    assert 0 < (model(tokens)[0] - before).norm() / before.norm() < 0.02


def test_an_adapter_trains_through_a_packed_base_in_one_graph():
    base = bt.quantize_(nn.Sequential(nn.Linear(32, 32)), "Q4_0")
    other = nn.Linear(32, 32)
    other.load_state_dict({"weight": base[0].weight, "bias": base[0].bias})
    adapter, x = nn.Linear(32, 32), torch.randn(5, 32)
    compiled = torch.compile(base, backend="aot_eager", fullgraph=True)
    ours, theirs = (
        torch.autograd.grad(f(adapter(x)).sin().sum(), [adapter.weight, bias])
        for f, bias in ((compiled, base[0].bias), (other, other.bias))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("qtype", [name for name in TUNED_FORMATS if name != "MXFP4"])
@pytest.mark.parametrize("magnitude", [1e10, 1e-10])
def test_a_weight_beyond_the_range_of_the_scales_is_refused_and_fits_int8(qtype, magnitude):
    model = nn.Sequential(nn.Linear(256, 4), nn.Linear(256, 4))
    weight = model[1].weight.detach().normal_(std=magnitude)
    with pytest.raises(ValueError, match=f"quantize_: 1: {qtype} cannot hold a weight whose largest magnitude is"):
        bt.quantize_(model, qtype)
    assert all(type(layer) is nn.Linear for layer in model)
    assert ((bt.quantize_(model, "int8")[1].weight - weight) / magnitude).abs().max() < 0.02


@pytest.mark.parametrize("qtype", WRITABLE)
@pytest.mark.parametrize("largest", [0, 1e-3, 1e4, 3e4])
def test_every_type_holds_the_weights_that_are_not_read_back(qtype, largest):
    layer = nn.Linear(256, 4)
    weight = layer.weight.detach().uniform_(-largest, largest)
    allowed = {"Q2_K": 0.25, "Q3_K": 0.14, "MXFP4": 0.14}.get(qtype, 0.1)
    assert (PackedLinear.from_float(layer, qtype).weight - weight).norm() <= allowed * weight.norm()


@pytest.mark.parametrize("magnitude", [1e36, 1e-36])
def test_mxfp4_has_the_range_of_float32(magnitude):
    weight = (layer := nn.Linear(256, 4)).weight.detach().normal_(std=magnitude)
    assert ((PackedLinear.from_float(layer, "MXFP4").weight - weight) / magnitude).std() < 0.13


def test_int8_weights_take_int8_activations():
    model, x = nn.Sequential(nn.Linear(70, 9)), torch.randn(3, 70)
    layer = bt.quantize_(model, "int8", int8_activations=True)[0]
    exact, rounded = (bt.linear_int8w(x, layer.packed, layer.scales, layer.bias, flag) for flag in (False, True))
    assert torch.equal(model(x), rounded) and 0 < (rounded - exact).norm() < 0.02 * exact.norm()


def test_large_weights_that_stay_float_are_named_and_tables_are_packed_on_request():
    model = nn.ModuleDict({"table": nn.Embedding(64, 32), "conv": nn.Conv2d(16, 16, 3), "tiny": nn.Embedding(2, 32)})
    model["out"], calls = nn.Linear(32, 32), []
    model.table.register_forward_hook(lambda *_: calls.append("hook"))
    with pytest.warns(UserWarning, match="2 large weights stay float, .*: conv.weight, table.weight$"):
        bt.quantize_(model, "Q8_0")
    with pytest.warns(UserWarning) as caught:
        bt.quantize_(model, "Q4_0", tables=True, skip="conv")
    assert [str(warning.message).rpartition("having ")[2] for warning in caught] == ["Q8_0 weights already: out"]
    model.table(torch.tensor(1))
    assert type(model.table) is type(model.tiny) is PackedEmbedding and calls == ["hook"]


def test_a_layer_that_is_tied_to_a_float_weight_stays_float_and_tied():
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="tied to that of 0, which stays float: 1"):
        bt.quantize_(model, "Q8_0", skip=["0"])
    assert model[1].weight is model[0].weight and type(model[1].weight) is nn.Parameter


def test_progress_shows_only_once_packing_takes_long(capsys, monkeypatch):
    bt.quantize_(nn.Sequential(nn.Linear(32, 32)), "Q8_0")
    assert not capsys.readouterr().err
    monkeypatch.setattr(_quantize, "_SECONDS_BEFORE_PROGRESS", 0)
    bt.quantize_(nn.Sequential(nn.Linear(32, 32)), "Q8_0")
    assert "Packing as Q8_0: 100%" in capsys.readouterr().err


def test_the_layer_that_is_replaced_stays_as_it_was():
    model = nn.Sequential(layer := nn.Linear(32, 32))
    layer.compile(backend="eager")
    bt.quantize_(model, "Q4_0")
    x = torch.randn(32)
    assert type(layer) is nn.Linear and torch.equal(model(x), bt.gguf_linear(x, model[0].packed, "Q4_0", layer.bias))


def test_layers_that_cannot_be_packed_are_named_and_shared_ones_stay_shared():
    shared, hooked = nn.Linear(32, 32), nn.Linear(32, 32)
    hooked.register_forward_hook(lambda *_: None)
    model = nn.ModuleDict(
        {"a": shared, "b": shared, "odd": nn.Linear(40, 8), "hooked": hooked, "head": nn.Sequential(nn.Linear(32, 2))}
    )
    with pytest.warns(UserWarning) as caught:
        bt.quantize_(model, "Q4_0", int8_activations=True, skip=["head"])
    assert [str(warning.message).rpartition("having ")[2] for warning in caught] == [
        "rows that are not a multiple of 32 values: odd",
        "hooks: hooked",
    ]
    assert model.a is model.b and model.a.int8_activations and type(model.head[0]) is type(model.odd) is nn.Linear


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"qtype": "Q4_K_M"}, "qtype must be one of"),
        ({"qtype": "IQ2_XS"}, "qtype must be one of .*MXFP4, int8, got 'IQ2_XS'"),
        ({"qtype": "int8", "skip": ["2"]}, "skip must name modules of the model, got '2'"),
        ({"qtype": "int8"}, "quantize_: 1: .*must be finite, got inf"),
    ],
)
def test_a_refusal_changes_nothing(options, complaint):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.detach()[3, 3] = torch.inf
    with pytest.raises(ValueError, match=complaint):
        bt.quantize_(model, **options)
    assert all(type(layer) is nn.Linear for layer in model)
