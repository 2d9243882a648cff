"""What worked before `patch` works after."""

import copy
import functools
import io
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama import modeling_llama

import brotensor_torch as bt
from tests.support.encoders import CASES
from tests.support.models import assert_near, decoder, ops_of, patched, shaken

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
IDS = torch.arange(1, 13).view(2, 6)


def uses_our_ops(call):
    return any(name.startswith("brotensor::") for name in ops_of(call))


def layers(dtype=torch.float32):
    stack = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Linear(3, 5), nn.ReLU(inplace=True), nn.LayerNorm(5)
    return shaken(nn.Sequential(*stack)).to(dtype)


class OnOneTensor(nn.Module):
    """A model as a function of one of its arguments."""

    def __init__(self, model, name, others):
        super().__init__()
        self.model, self.name, self.others = model, name, others
        self.eval()

    def forward(self, x):
        return self.model(**{self.name: x}, **self.others)[0]


def example(name):
    """A model and its input. Attention is eager, since torch's CPU kernel has no forward mode or second derivative."""
    if name == "layers":
        return layers(), torch.randn(2, 2, 5, 5)
    if name not in CASES:
        others = {"use_cache": False} | ({"labels": IDS} if name == "llama" else {})
        return OnOneTensor(decoder(name, "eager"), "inputs_embeds", others), torch.randn(2, 6, 64)
    model, inputs = CASES[name][0](), CASES[name][1]()
    if name == "gated t5":
        inputs["inputs_embeds"] = torch.randn(*inputs.pop("input_ids").shape, 32)
    if name in ("gated t5", "whisper"):
        model.set_attn_implementation("eager")
    first = next(key for key, value in inputs.items() if torch.is_tensor(value) and value.is_floating_point())
    return OnOneTensor(model, first, {key: value for key, value in inputs.items() if key != first}), inputs[first]


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def penalty_gradients(model, x):
    """Second derivatives, by the input and by every weight."""
    inputs = [x.clone().requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]
    first = torch.autograd.grad(model(inputs[0]).sin().sum(), inputs, create_graph=True, materialize_grads=True)
    second = torch.autograd.grad(sum(t.square().sum() for t in first), inputs, materialize_grads=True)
    return torch.cat([t.flatten() for t in second])


def weight_gradients(model, x):
    def loss(weights):
        return torch.func.functional_call(model, weights, x).sin().sum()

    return torch.cat([t.flatten() for t in torch.func.grad(loss)(dict(model.named_parameters())).values()])


@pytest.mark.parametrize("name", ["layers", "llama", "gemma2", "qwen3_5_text", "gated t5", "whisper", "sam", "unet"])
def test_transforms_and_second_derivatives(name):
    theirs, x = example(name)
    ours = patched(theirs)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        for use in (weight_gradients, forward_mode, penalty_gradients):
            assert_near(use(ours, x), use(theirs, x), 2e-4, use.__name__)
    assert uses_our_ops(lambda: ours(x))


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: torch.vmap(model)(x[:, None]),
        lambda model, x: torch.func.hessian(lambda x: model(x).sin().sum())(x),
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model, x: torch.compile(torch.func.grad(lambda x: model(x).sin().sum()), backend="eager")(x),
        lambda model, x: torch.fx.symbolic_trace(model)(x),
    ],
    ids=["vmap", "hessian", "batched gradients", "compiled grad", "fx"],
)
def test_other_transforms(use):
    theirs, x = example("layers")
    assert_near(use(patched(theirs), x), use(theirs, x), 2e-4)


@pytest.mark.parametrize("name", ["layers", "gemma2"])
def test_a_batch_of_second_derivatives(name):
    theirs, x = example(name)
    directions = torch.randn(2, *x.requires_grad_().shape)
    mine, other = (torch.autograd.grad(m(x).sin().sum(), x, create_graph=True)[0] for m in (patched(theirs), theirs))
    expected = torch.stack([torch.autograd.grad(other, x, each, retain_graph=True)[0] for each in directions])
    assert_near(torch.autograd.grad(mine, x, directions, is_grads_batched=True)[0], expected, 2e-4)


def test_our_attention_by_name_under_a_transform():
    theirs, x = example("gemma2")
    (ours := copy.deepcopy(theirs)).model.set_attn_implementation("brotensor")
    for use in (weight_gradients, forward_mode):
        assert_near(use(ours, x), use(theirs, x), 1e-4)


def test_sparse_complex_and_integer_tensors():
    theirs, x = nn.Linear(4, 3), torch.randn(2, 4)
    ours = patched(theirs)
    for sparse in (x.to_sparse(), x.to_sparse_csr()):
        assert torch.equal(ours(sparse), theirs(sparse))
    for layer in (ours, theirs):
        layer.weight = nn.Parameter(layer.weight.detach().to_sparse_csr())
    assert torch.equal(ours(x), theirs(x))

    for theirs, shape in [(nn.Linear(4, 3), [2, 4]), (nn.Conv2d(2, 2, 3), [1, 2, 4, 4])]:
        ours = patched(theirs)
        for dtype in (torch.cfloat, torch.int64):
            x = torch.randint(9, shape).to(dtype)
            weights = {name: torch.randint(9, t.shape).to(dtype) for name, t in theirs.state_dict().items()}
            assert torch.equal(*(torch.func.functional_call(layer, weights, x) for layer in (ours, theirs)))


def test_rotary_frequencies_that_are_learned():
    attention, x = decoder().model.layers[0].self_attn, torch.randn(1, 5, 64)
    angles = torch.randn(1, 5, 8, requires_grad=True)

    def gradient(layer):
        doubled = torch.cat([angles, angles], -1)
        return torch.autograd.grad(layer(x, (doubled.cos(), doubled.sin()), None)[0].sin().sum(), angles)[0]

    assert_near(gradient(patched(attention)), gradient(attention))


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        ("layers", True),
        ("layers", False),
        pytest.param("gemma2", True, marks=pytest.mark.slow),
        pytest.param("unet", False, marks=pytest.mark.slow),
    ],
)
def test_onnx_export(name, dynamo):
    import onnxruntime

    (theirs, x), file = example(name), io.BytesIO()
    torch.onnx.export(patched(theirs), (x,), file, dynamo=dynamo, input_names=["x"], external_data=False)
    (found,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_near(torch.from_numpy(found), theirs(x), 1e-4)


def test_onnx_export_of_a_program_that_holds_our_ops():
    theirs, x = example("layers")
    program = torch.export.export(patched(theirs), (x,))
    assert "brotensor.conv2d" in program.graph_module.code
    assert_near(torch.onnx.export(program)(x)[0], theirs(x), 1e-4)


@pytest.mark.parametrize(
    "convert", [lambda model, x: torch.jit.script(model), torch.jit.trace], ids=["script", "trace"]
)
def test_torchscript_needs_none_of_our_ops_and_leaves_the_model_patched(convert):
    theirs, x = example("layers")
    converted = convert(ours := patched(theirs), x)
    assert torch.equal(converted(x), theirs(x)) and "brotensor::" not in str(converted.inlined_graph)
    assert ops_of(lambda: ours(x)) >= {f"brotensor::{op}" for op in ("conv2d", "group_norm", "linear", "layer_norm")}


def test_quantize_dynamic_converts_the_same_layers():
    theirs = decoder()
    mine, other = (torch.ao.quantization.quantize_dynamic(model, {nn.Linear}) for model in (patched(theirs), theirs))
    quantised = torch.ao.nn.quantized.dynamic.Linear
    assert sum(isinstance(module, quantised) for module in mine.modules()) == 15
    assert_near(mine(IDS).logits, other(IDS).logits, 0.05)  # a rounding can move a value by a step of int8


def test_a_patched_class_equals_only_its_original():
    kind = type(patched(nn.Linear(1, 1)))
    assert kind is not nn.Linear and kind == nn.Linear and {nn.Linear: 1}[kind] == 1 and kind in [nn.Linear]
    assert kind != nn.Conv1d and type("Mine", (kind,), {}) not in {kind, nn.Linear}


def test_peft_adapts_a_patched_model_and_its_packed_sequences_stay_apart():
    theirs, config = decoder(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ours = peft.get_peft_model(patched(theirs), copy.deepcopy(config))
    (theirs := peft.get_peft_model(theirs, config)).load_state_dict(ours.state_dict())
    packed = ours(input_ids=IDS.view(1, 12), position_ids=torch.arange(6).repeat(1, 2)).logits
    assert_near(packed.view(2, 6, -1), theirs(input_ids=IDS).logits)


def squashed(original):
    """As a careful user would write it."""

    @functools.wraps(original)
    def changed(*args, **kwargs):
        result = original(*args, **kwargs)
        return (result[0].tanh(), *result[1:]) if isinstance(result, tuple) else result.tanh()

    return changed


def resolve(path):
    """The owner and the name of an attribute."""
    import diffusers

    roots = {"nn": nn, "F": F, "llama": modeling_llama, "gemma2": modeling_gemma2, "transformers": transformers}
    root, *middle, name = path.split(".")
    return functools.reduce(getattr, middle, (roots | {"diffusers": diffusers})[root]), name


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("layers", "nn.Linear.forward"),
        ("layers", "nn.Conv2d._conv_forward"),
        ("layers", "F.layer_norm"),
        ("llama", "llama.LlamaMLP.forward"),
        ("llama", "llama.LlamaAttention.forward"),
        ("gemma2", "gemma2.rotate_half"),
        ("gemma2", "gemma2.eager_attention_forward"),
        ("llama", "transformers.activations.SiLUActivation.forward"),
        ("llama", "transformers.loss.loss_utils.fixed_cross_entropy"),
        ("gemma2", "gemma2.Gemma2RMSNorm._norm"),
        ("qwen3_5_text", "transformers.models.qwen3_5.modeling_qwen3_5.l2norm"),
        ("sam", "F.scaled_dot_product_attention"),
        ("unet", "F.scaled_dot_product_attention"),
        ("unet", "nn.GroupNorm.forward"),
        ("unet", "diffusers.models.attention_processor.AttnProcessor2_0.__call__"),
    ],
)
@torch.no_grad()
def test_a_function_that_is_changed_before_or_after_is_kept(name, path, monkeypatch):
    theirs, x = example(name)
    earlier, before = patched(theirs), theirs(x)
    monkeypatch.setattr(*resolve(path), squashed(getattr(*resolve(path))))
    expected = theirs(x)
    assert (expected - before).abs().max() > 1e-3 * before.abs().max()
    for ours in (earlier, patched(theirs), pickle.loads(pickle.dumps(earlier))):
        assert_near(ours(x), expected)
    monkeypatch.undo()
    assert_near(earlier(x), before)


def test_a_function_borrowed_from_another_model_is_kept(monkeypatch):
    from transformers.models.cohere import modeling_cohere

    monkeypatch.setattr(modeling_llama, "rotate_half", modeling_cohere.rotate_half)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", nn.Identity.forward)
    report = bt.patch(ours := copy.deepcopy(theirs := decoder()))
    assert report.left["model.layers.0.self_attn"] == "the rotate_half that its class runs was replaced"
    assert_near(ours(IDS).logits, theirs(IDS).logits)


def test_a_replaced_sdpa_is_kept(monkeypatch):
    earlier = patched(theirs := decoder())
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", squashed(ALL_ATTENTION_FUNCTIONS["sdpa"]))
    later = copy.deepcopy(theirs)
    assert bt.patch(later).left["<attention>"] == "the function behind sdpa was replaced"
    for ours in (earlier, later):
        assert_near(ours(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize(
    ("name", "module", "method"),
    [
        ("layers", "0", "_conv_forward"),
        ("layers", "2", "forward"),
        ("gemma2", "model.model.layers.0.mlp.act_fn", "forward"),
        ("gemma2", "model.model.norm", "_norm"),
        ("unet", "model.mid_block.attentions.0.transformer_blocks.0.ff.net.0", "gelu"),
    ],
)
@torch.no_grad()
def test_a_method_that_one_layer_is_given_before_or_after_is_kept(name, module, method):
    theirs, x = example(name)
    earlier, later, before = patched(theirs), copy.deepcopy(theirs), theirs(x)
    for model in (theirs, earlier, later):
        layer = model.get_submodule(module)
        setattr(layer, method, squashed(getattr(layer, method)))
    bt.patch(later)
    assert (theirs(x) - before).abs().max() > 1e-3 * before.abs().max()
    for ours in (earlier, later):
        assert_near(ours(x), theirs(x))


def test_compiled_and_scripted_code_follows_a_changed_forward(monkeypatch):
    ours, x = patched(nn.Sequential(nn.Linear(2, 2))), torch.ones(2)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    compiled(x)

    def forward(self, input):
        return input + 1

    monkeypatch.setattr(nn.Linear, "forward", forward)
    monkeypatch.setattr(torch.jit._recursive, "concrete_type_store", torch.jit._recursive.ConcreteTypeStore())
    assert compiled(x).tolist() == torch.jit.script(ours)(x).tolist() == [2, 2]


def test_an_inner_model_keeps_the_configuration_of_the_outer():
    model = decoder(attn_implementation="eager")
    config = model.config
    bt.patch(model.model)
    assert all(module.config is config for module in model.modules() if hasattr(module, "config"))
    assert "brotensor::flash_attention" in ops_of(lambda: model(IDS))
    config.output_attentions = True  # which transformers allows only with eager attention
    assert len(model(IDS).attentions) == 2
    model.config.output_attentions = False
    model.set_attn_implementation("sdpa")
    assert "brotensor::flash_attention" in ops_of(lambda: model(IDS))


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_what_the_first_release_pickled_opens(kind):
    """It had no separator, the configuration named our attention, and of the stacks only Qwen3.5's had a swap."""
    theirs, positions = decoder(kind), torch.arange(6).repeat(1, 2)
    ours = patched(theirs).model
    for handle in vars(ours).pop("_sequence_separator").handles:
        handle.remove()
    ours._attention_before_patch, ours.config._attn_implementation_internal = "sdpa", "brotensor"

    if kind == "llama":
        ours.__class__ = type(theirs.model)
    opened = pickle.loads(pickle.dumps(ours))
    assert type(opened) is type(ours)
    assert_near(opened(IDS.view(1, 12), position_ids=positions)[0].view(2, 6, -1), theirs.model(IDS)[0])
    bt.unpatch(opened)
    assert opened.config._attn_implementation == "sdpa" and not uses_our_ops(lambda: opened(IDS))


@pytest.mark.parametrize("name", ["layers", "gemma2", "whisper", "unet"])
def test_the_flops_of_a_patched_model(name):
    theirs, x = example(name)

    def count(model, backward):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            y = model(x)
            if backward:
                y.sum().backward()
        return counter

    ours = patched(theirs)
    assert count(ours, False).get_total_flops() == count(theirs, False).get_total_flops() > 0
    # Our backward computes the scores again, which is half of the forward's work.
    counted = count(ours, True)
    scores = counted.get_flop_counts()["Global"].get(torch.ops.brotensor._attention_forward, 0) // 2
    assert counted.get_total_flops() == count(theirs, True).get_total_flops() + scores
