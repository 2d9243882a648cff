"""What `patch` and `unpatch` change, and what they leave."""

import copy
import functools
import pickle
import types

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode

import brotensor_torch as bt
from brotensor_torch._code import rebind as _rebind
from brotensor_torch.integrations import _obstacles
from tests.support.models import assert_near, decoder, ops_of, patched, shaken, unet
from tests.support.processes import python

IDS = torch.arange(1, 13).view(2, 6)


def ours_in(call):
    return {name.removeprefix("brotensor::") for name in ops_of(torch.no_grad()(call)) if "brotensor::" in name}


@pytest.mark.parametrize("make", [decoder, lambda: decoder("gemma2"), lambda: decoder("qwen3_5_text"), unet])
def test_the_state_is_untouched_and_unpatch_restores_everything(make):
    model = make()

    def snapshot():
        state = [(name, id(t)) for name, t in model.state_dict(keep_vars=True).items()]
        return state, repr(model), [id(module) for module in model.modules()]

    def insides():
        return [(id(type(module)), sorted(vars(module)), len(module._forward_pre_hooks)) for module in model.modules()]

    before, inside, attention = snapshot(), insides(), getattr(model.config, "_attn_implementation", None)
    assert bt.patch(model) == bt.patch(model) and snapshot() == before and insides() != inside
    for _ in range(2):
        bt.unpatch(model)
        assert snapshot() == before and insides() == inside
        assert getattr(model.config, "_attn_implementation", None) == attention


def test_no_other_model_changes_even_if_it_has_the_same_configuration():
    first = decoder()
    second = type(first)(first.config)
    before = second(IDS).logits
    bt.patch(first)
    assert first.config is second.config and "flash_attention_decode" in ours_in(lambda: first(IDS))
    assert not ours_in(lambda: second(IDS, labels=IDS)) and torch.equal(second(IDS).logits, before)
    bt.unpatch(first)
    assert not ours_in(lambda: first(IDS, labels=IDS))


def test_the_report():
    report = bt.patch(decoder("qwen3", hidden_act="tanh"), skip=["lm_head"])
    assert report.swapped["model.norm"] == "rms_norm" and report.left["lm_head"] == "it is in skip"
    assert str(report).splitlines() == [
        "swapped:",
        "     1 Qwen3ForCausalLM's attention  flash_attention",
        "     1 Qwen3ForCausalLM's loss       softmax_xent",
        "     1 Qwen3Model's attention        flash_attention",
        "     1 Qwen3Model                    lazy masks",
        "     2 Qwen3Attention                flash_attention and rope_apply",
        "    14 Linear                        linear",
        "     9 Qwen3RMSNorm                  rms_norm",
        "left:",
        "     1 Qwen3Model's inference step   it has a torch.nn.modules.activation.Tanh",
        "     1 Embedding                     patch has no rule for its class",
        "     2 Qwen3MLP                      we have no gated unit for Tanh",
        "     2 Tanh                          patch has no rule for its class",
        "     1 Qwen3RotaryEmbedding          patch has no rule for its class",
        "     1 Linear                        it is in skip",
    ]
    assert str(bt.patch(nn.ReLU())) == "swapped: nothing\nleft:\n     1 ReLU  patch has no rule for its class"


def test_a_skipped_attention_layer_keeps_its_attention():
    model = decoder()
    assert bt.patch(model, skip="model.layers.0").left["<attention>"] == "in 1 of 2 layers: it is in skip"
    assert ops_of(lambda: model(IDS)) >= {"brotensor::flash_attention", "aten::scaled_dot_product_attention"}
    bt.patch(model, skip="*.self_attn")
    assert "flash_attention" not in ours_in(lambda: model(IDS))


def test_skip_takes_patterns():
    def skipped(*patterns):
        return {name for name, why in bt.patch(decoder(), skip=iter(patterns)).left.items() if why == "it is in skip"}

    assert skipped("*.q_proj") == {"model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.q_proj"}
    assert skipped("model.layers.[1-9].mlp", "lm_*") == {"lm_head"} | {
        f"model.layers.1.mlp{part}" for part in ("", ".gate_proj", ".up_proj", ".down_proj", ".act_fn")
    }
    with pytest.raises(ValueError, match=r"skip must name modules of the model, got '\*.query'"):
        skipped("*.query")
    with pytest.raises(TypeError, match="skip must hold names or patterns, got a type"):
        skipped(nn.Linear)
    assert bt.patch(nn.ModuleDict({"a[0]": nn.Linear(1, 1)}), skip="a[0]").left == {"a[0]": "it is in skip"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: decoder("mixtral"),
        lambda: decoder("qwen3_5_text"),
        lambda: bt.quantize_(decoder(), "Q8_0"),
        lambda: nn.TransformerEncoderLayer(8, 2, 16),
        unet,
    ],
)
def test_the_report_lists_every_module_with_weights_once(make):
    report = bt.patch(model := make())
    holders = {name.rpartition(".")[0] for name in model.state_dict()}
    assert holders <= report.swapped.keys() | report.left.keys() and not report.swapped.keys() & report.left.keys()


def test_the_reasons_in_the_report():
    sparse, own = nn.Linear(2, 2), nn.Conv2d(1, 1, 3)
    sparse.weight, own._conv_forward = nn.Parameter(sparse.weight.detach().to_sparse()), None
    layers = [
        nn.Linear(2, 2, dtype=torch.cfloat),
        sparse,
        own,
        nn.MultiheadAttention(2, 1),
        torch.jit.script(nn.Linear(1, 1)),
    ]
    assert bt.patch(nn.Sequential(*layers)).left == {
        "0": "we have no cpu kernel for torch.complex64",
        "1": "its weight has the layout torch.sparse_coo",
        "2": "it has a _conv_forward of its own",
        "3": "patch has no rule for its class",
        "3.out_proj": "it is a subclass of Linear",
        "4": "patch has no rule for its class",
    }
    assert bt.patch(decoder("mistral", "brotensor")).swapped["<attention>"] == "flash_attention"
    (model := decoder()).loss_function = nn.functional.cross_entropy
    assert bt.patch(model).left["<loss>"] == "it has a loss_function of its own"


def test_a_skipped_module_is_not_bypassed_by_its_parent():
    block, x, time = unet().mid_block.resnets[0], torch.randn(1, 64, 4, 4), torch.randn(1, 192)
    report = bt.patch(block, skip=["norm1", "norm2"])
    assert report.left[""] == "skip holds a module whose work it would take over"
    assert report.left["norm1"] == "it is in skip" and ours_in(lambda: block(x, time)) == {"conv2d", "linear"}

    mlp = transformers.models.sam.modeling_sam.SamMLPBlock(transformers.SamVisionConfig(hidden_size=8, mlp_dim=8))
    assert bt.patch(mlp, skip="lin1").swapped == {"lin2": "linear"}


def test_bad_arguments_change_nothing():
    model = patched(decoder())
    with pytest.raises(ValueError, match=r"brotensor::patch: skip must name modules of the model, got 'head'"):
        bt.patch(model, skip=["lm_head", "head"])
    assert "linear" in ours_in(lambda: model.lm_head(torch.ones(64)))
    with pytest.raises(TypeError, match=r"patch: model must be a torch.nn.Module or a diffusers pipeline, got Flux"):
        bt.patch(type("FluxPipeline", (), {})())
    with pytest.raises(TypeError, match=r"brotensor::unpatch: model must be a torch.nn.Module or .*, got str$"):
        bt.unpatch("model")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_copy_is_patched_and_independent(clone, kind):
    model = patched(decoder(kind))
    other, ran = clone(model), ours_in(lambda: model(IDS, labels=IDS))
    assert torch.equal(other(IDS).logits, model(IDS).logits) and ours_in(lambda: other(IDS, labels=IDS)) == ran
    bt.unpatch(other)
    assert not ours_in(lambda: other(IDS)) and ours_in(lambda: model(IDS, labels=IDS)) == ran


def test_a_saved_model_opens_without_the_pack(tmp_path):
    model = decoder()
    model.save_pretrained(tmp_path / "before")
    patched(model).save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / file.name).read_bytes() == file.read_bytes()


def test_hooks_still_run():
    model, seen = patched(decoder()), []
    for name in ("act_fn", "up_proj"):
        getattr(model.model.layers[0].mlp, name).register_forward_hook(lambda *_, name=name: seen.append(name))
    assert len(model(IDS, output_hidden_states=True).hidden_states) == 3 and seen == ["act_fn", "up_proj"]

    block = patched(unet()).mid_block.resnets[0]
    block.norm2.register_forward_hook(lambda module, inputs, output: output * 0)
    x, time = torch.randn(1, 64, 4, 4), torch.randn(1, 192)
    assert_near(block(x, time), x + block.conv2.bias[:, None, None])


def test_a_patched_model_can_be_quantised_and_adapted():
    theirs = decoder()
    ours = patched(theirs)
    assert_near(bt.quantize_(ours, "Q8_0")(IDS).logits, bt.quantize_(theirs, "Q8_0")(IDS).logits)
    assert isinstance(ours.lm_head, bt.nn.PackedLinear) and "lm_head" not in bt.patch(ours).left


def test_our_attention_is_not_recommended_to_a_model_that_cannot_use_it():
    reason = bt.patch(decoder("bloom")).left["<attention>"]
    assert reason == "BloomAttention does not go through transformers' attention interface"


def test_offloaded_layers_are_left_to_accelerate():
    theirs = decoder()
    report = bt.patch(ours := accelerate.cpu_offload(copy.deepcopy(theirs), torch.device("cpu")))
    assert "a forward of its own" in report.left["model.norm"]
    assert_near(ours(IDS).logits, theirs(IDS).logits)
    assert_near(accelerate.cpu_offload(patched(theirs), torch.device("cpu"))(IDS).logits, theirs(IDS).logits)


def test_few_rows_under_autocast_do_not_cast_the_weight():
    layer, x = patched(nn.Linear(64, 8)), torch.randn(2, 64).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert "aten::_to_copy" not in ops_of(lambda: layer(x)) and layer(x.float()).dtype == torch.bfloat16
        found = layer(x)
    assert torch.equal(found, bt.linear(x, layer.weight, layer.bias))


def test_an_attention_that_the_user_chose_stays():
    assert bt.patch(decoder(attn_implementation="flex_attention")).left["<attention>"] == "it was set to flex_attention"


@pytest.mark.parametrize(
    ("layer", "shape", "op"),
    [
        (lambda: nn.Linear(5, 3), [5], "linear"),
        (lambda: nn.Linear(5, 3, bias=False).double(), [0, 2, 5], "linear"),
        (lambda: nn.LayerNorm(5, elementwise_affine=False), [2, 5], "layer_norm"),
        (lambda: nn.LayerNorm([2, 5]), [2, 5], None),
        (lambda: nn.GroupNorm(2, 6), [3, 6], "group_norm"),
        (lambda: nn.Conv2d(4, 6, 3, padding=1), [1, 4, 7, 7], "conv2d"),
        (lambda: nn.Conv2d(4, 6, 3), [4, 7, 7], None),
        (lambda: nn.Conv2d(4, 6, 3, padding="same"), [1, 4, 7, 7], None),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"), [1, 4, 7, 7], None),
        (lambda: nn.Conv1d(4, 6, 3), [1, 4, 7], None),
        (lambda: nn.Conv1d(4, 6, 3, 2, 1, 2, 2).half(), [1, 4, 9], "conv1d"),
        (lambda: nn.Conv3d(4, 6, 2).half(), [1, 4, 3, 3, 3], "conv3d"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).linear1, [2, 8], "linear"),
    ],
)
def test_torchs_layers(layer, shape, op):
    theirs = shaken(layer())
    x = torch.randn(shape, dtype=getattr(theirs.weight, "dtype", None))
    ours = patched(theirs)
    torch.testing.assert_close(ours(x), theirs(x))
    assert ours_in(lambda: ours(x)) == {op} - {None} and isinstance(ours, type(theirs))


def test_a_model_that_leaves_the_cpu_goes_back_to_torchs_single_kernels():
    model = patched(nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Linear(3, 3), nn.LayerNorm(3))).to("meta")
    assert not ours_in(lambda: model(torch.empty(1, 2, 5, 5, device="meta")))


@pytest.mark.parametrize("built", [False, True])
def test_on_a_gpu_only_what_takes_torch_several_kernels_is_swapped(built, monkeypatch):
    monkeypatch.setattr(_obstacles, "has_kernels", lambda key: built)
    model = decoder()
    with FakeTensorMode():
        for module in model.modules():
            for name, t in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(torch.empty(t.shape, device="cuda")))
    report = bt.patch(model)
    assert {*report.swapped.values()} == (
        {"rms_norm", "rope_apply", "a gated unit", "softmax_xent", "fused_linear and qkv_rope_append"}
        if built
        else set()
    )
    reason = "torch's GPU kernel is not known to be slower" if built else "this build has no kernels for cuda"
    assert report.left["lm_head"] == report.left["<attention>"] == reason


class Marked(torch.Tensor):
    pass


def test_weights_of_a_tensor_subclass_stay_with_torch():
    layer = patched(nn.Linear(2, 2))
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Marked))
    assert not ours_in(lambda: layer(torch.ones(2))) and bt.patch(layer).left == {"": "its weight is a Marked"}


def test_a_layer_that_somebody_else_wrapped():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].forward, model[1].forward = functools.partial(model[0].forward), model[1].forward
    report = bt.patch(model)
    assert [*report.swapped] == ["1", "2"] and "a forward of its own" in report.left["0"]
    assert ours_in(lambda: model[1](torch.ones(2))) == {"linear"}

    nn.utils.parametrizations.weight_norm(model[2])
    assert ours_in(lambda: copy.deepcopy(model[2])(torch.ones(2))) == {"linear"}
    with pytest.raises(RuntimeError, match="brotensor::unpatch: 2 was wrapped after it was patched"):
        bt.unpatch(model)
    assert ours_in(lambda: model[1](torch.ones(2))) == {"linear"}
    nn.utils.parametrize.remove_parametrizations(model[2], "weight")
    bt.unpatch(model)
    assert all(type(layer) is nn.Linear for layer in model)


def test_a_version_of_a_listed_class_that_does_something_else_is_left_alone(monkeypatch):
    (layer := nn.Linear(2, 2)).limit = 7
    release = "class Linear:\n    def forward(self, x): return F.linear(x, self.weight).clamp(max=self.limit)"
    exec(release, vars(nn.modules.linear), classes := {})
    monkeypatch.setattr(nn.Linear, "forward", classes["Linear"].forward)
    assert bt.patch(layer).left == {"": "this version of it uses limit, which ours would ignore"}


def test_rebinding_reaches_through_decorators_and_helpers_and_changes_no_original():
    module = types.ModuleType("some_library")
    source = """
import functools
def doubled(f): return functools.wraps(f)(lambda *args, **kwargs: 2 * f(*args, **kwargs))
def kernel(x): return x + 1
def helper(x): return sum(kernel(x) for _ in range(1))
@doubled
@doubled
def forward(x, *, more=100): return helper(x) + more
"""
    exec(source, vars(module))
    rebound = _rebind.rebind(module.forward, {"kernel": lambda x: x + 2})
    assert (rebound(1), module.forward(1), _rebind.names_reached(module.forward)) == (412, 408, {"helper", "kernel"})
    assert _rebind.names_reached(functools.cache(module.helper)) == set()


def test_patching_a_torch_model_imports_no_other_library():
    code = "import sys, torch, brotensor_torch as bt; bt.patch(torch.nn.Linear(1, 1)); print(*sys.modules)"
    assert not {"transformers", "diffusers", "torch._dynamo"} & {*python(code)}
