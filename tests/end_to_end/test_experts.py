"""transformers' mixtures of experts: on `moe_experts`, and packed."""

import copy
import importlib
import inspect
import pickle
from pathlib import Path

import pytest
import torch
import transformers

import brotensor_torch as bt
from brotensor_torch.nn._experts import GATE, POST_NORM, stack_names
from tests.support.models import (
    assert_near,
    assert_same_gradients,
    decoder,
    graph_breaks,
    greedy,
    ops_of,
    padded_batch,
    patched,
)

IDS = torch.arange(1, 25).view(2, 12)
FOUR = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {"mixtral": FOUR, "gpt_oss": FOUR | {"swiglu_limit": 1.0}, "qwen3_moe": FOUR | {"moe_intermediate_size": 32}}
each_model = pytest.mark.parametrize("kind", MODELS)


def mixture(kind="mixtral", **options):
    return decoder(kind, **MODELS[kind] | options)


def by_name(model, name="brotensor"):
    (ours := copy.deepcopy(model)).set_experts_implementation(name)
    return ours


def expanded(packed, like):
    """A float model with the packed one's values."""
    state = dict(like.state_dict())
    for name, layer in packed.named_modules():
        if hasattr(layer, "count"):
            rows = layer.weight.dequantize().unflatten(0, (layer.count, -1))
            state[name] = rows.mT if packed.get_submodule(name.rpartition(".")[0]).is_transposed else rows
        elif hasattr(layer, "qtype"):
            state[f"{name}.weight"] = layer.weight.dequantize()
    (model := copy.deepcopy(like)).load_state_dict(state)
    return model


@each_model
@pytest.mark.parametrize("make", [patched, by_name])
def test_logits_gradients_and_generation_are_eagers(kind, make):
    theirs = by_name(mixture(kind), "eager")
    ours = make(theirs)
    assert "brotensor::moe_experts" in ops_of(lambda: ours(IDS))
    for model in (ours, theirs):
        model(IDS, labels=IDS, output_router_logits=True).loss.backward()
    assert_same_gradients(ours, theirs)
    assert_near(greedy(ours, inputs := padded_batch())[1], greedy(theirs, inputs)[1], 1e-4)
    breaks, found = graph_breaks(ours, IDS, use_cache=False)
    assert breaks == 0
    assert_near(found.logits, theirs(IDS).logits)


def _classes_of_experts():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "@use_experts_implementation" in path.read_text(encoding="utf-8"):
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            yield from (kind for kind in vars(module).values() if inspect.isclass(kind) and hasattr(kind, GATE))


class _Sizes:
    """Answers for any model's configuration."""

    _experts_implementation, moe_latent_size, swiglu_limits = "eager", None, [0.5] * 33

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        answers = {
            "act": "relu2" if name.startswith("mlp") else "silu",
            "limit": 0.5,
            "alpha": 1.702,
            "eps": 1e-6,
            "size": 32,
            "dim": 32,
            "bias": False,
        }
        return next((answer for part, answer in answers.items() if part in name), 4)


@pytest.mark.slow
def test_every_class_of_experts_patched_by_name_and_packed():
    x, routing, chosen, left = torch.randn(9, 32), torch.rand(9, 2), torch.rand(9, 4).topk(2).indices, set()
    for kind in _classes_of_experts():
        extra = [name for name, each in inspect.signature(kind).parameters.items() if each.default is each.empty][1:]
        theirs = kind(_Sizes(), *[32] * len(extra))
        for weight in theirs.parameters():
            weight.detach().normal_(std=0.3)
        ours, named, packed = (copy.deepcopy(theirs) for _ in range(3))
        left |= {kind.__name__} if "" in bt.patch(ours).left else set()
        named.config._experts_implementation = "brotensor"
        for layer in (theirs, ours, named):
            layer(x, chosen, routing).square().sum().backward()
        for layer in (ours, named):
            assert_near(layer(x, chosen, routing), theirs(x, chosen, routing), what=kind.__name__)
            assert_same_gradients(layer, theirs)
        bt.quantize_(packed, "Q8_0")
        assert_near(packed(x, chosen, routing), theirs(x, chosen, routing), 0.03, kind.__name__)
    print(sorted(left))
    assert len(left) < 8


def test_a_gate_that_we_do_not_know_is_left_but_can_be_packed():
    theirs = mixture(hidden_act="tanh")
    ours = copy.deepcopy(theirs)
    assert bt.patch(ours).left["model.layers.0.mlp.experts"] == "moe_experts does not have its gate"
    assert_near(by_name(theirs)(IDS).logits, theirs(IDS).logits)
    assert_near(bt.quantize_(ours, "Q8_0")(IDS).logits, expanded(ours, theirs)(IDS).logits)


def test_the_names_of_the_interface():
    source = inspect.getsource(transformers.integrations.moe.batched_mm_experts_forward)
    assert all(
        f"self.{name}" in source for name in (GATE, POST_NORM, *stack_names(mixture().model.layers[0].mlp.experts))
    )


@each_model
@pytest.mark.parametrize("qtype", ["Q8_0", "int8"])
def test_packed_experts_compute_save_and_load(kind, qtype, tmp_path):
    floats = mixture(kind)
    floats.save_pretrained(tmp_path / "floats")
    ours = bt.quantize_(copy.deepcopy(floats), qtype)
    assert not [name for name, t in ours.named_parameters() if t.dim() == 3]
    assert ours.num_parameters() == floats.num_parameters()
    assert_near(expected := ours(IDS).logits, expanded(ours, floats)(IDS).logits)
    assert_near(greedy(patched(ours), inputs := padded_batch())[1], greedy(ours, inputs)[1], 1e-4)

    ours.save_pretrained(tmp_path / "packed")
    auto = transformers.AutoModelForCausalLM
    again, report = auto.from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert not any(report.values())
    while_loading = auto.from_pretrained(tmp_path / "floats", quantization_config=bt.BrotensorConfig(qtype))
    (by_state := bt.quantize_(mixture(kind), qtype)).load_state_dict(ours.state_dict())
    for other in (again, while_loading, by_state, pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert torch.equal(other(IDS).logits, expected)
    assert_near(again.dequantize()(IDS).logits, expected)


def test_a_state_with_float_experts_beside_packed_layers_loads():
    """0.1.0's `quantize_` left experts as they were."""
    old = bt.quantize_(mixture(), "Q8_0", skip=[f"model.layers.{i}.mlp.experts" for i in range(2)])
    (ours := bt.quantize_(mixture(), "Q8_0")).load_state_dict(old.state_dict())
    assert type(ours.model.layers[0].mlp.experts) is type(old.model.layers[0].mlp.experts)
    assert torch.equal(ours(IDS).logits, old(IDS).logits)


def test_gradients_pass_through_packed_experts():
    floats = mixture()
    ours = bt.quantize_(copy.deepcopy(floats), "Q4_0")
    found = [
        torch.autograd.grad(m(IDS, labels=IDS).loss, m.model.layers[0].mlp.gate.weight)[0]
        for m in (ours, expanded(ours, floats))
    ]
    assert_near(*found, 1e-4)


def test_a_q8_0_mixtral_is_under_35_percent_of_its_size():
    def size(model):
        return sum(t.nbytes for t in model.state_dict().values())

    model = mixture(num_local_experts=8)
    assert size(bt.quantize_(copy.deepcopy(model), "Q8_0")) < 0.35 * size(model)


def test_a_stack_whose_rows_are_not_whole_blocks_stays_float():
    floats = mixture(intermediate_size=48)
    with pytest.warns(
        UserWarning, match="rows that are not a multiple of 32 values: model.layers.0.mlp.experts.down_proj"
    ):
        ours = bt.quantize_(copy.deepcopy(floats), "Q8_0")
    assert_near(ours(IDS).logits, expanded(ours, floats)(IDS).logits)
