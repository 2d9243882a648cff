"""A packed layer's `weight`: reading it, writing it, and tying it."""

import copy
import gc
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch.nn import PackedEmbedding, PackedLinear
from tests.support.models import ops_of

TYPES = pytest.mark.parametrize("qtype", ["Q4_0", "int8"])


def linear(qtype="Q4_0", **options):
    return PackedLinear.from_float(nn.Linear(32, 6), qtype, **options)


def tied(qtype="Q4_0"):
    model = nn.Sequential(nn.Embedding(6, 32), nn.Linear(32, 6, bias=False))
    model[1].weight = model[0].weight
    return bt.quantize_(model, qtype)


def test_it_describes_itself_without_expanding():
    layer, found = linear().bfloat16(), []

    def ask():
        weight = layer.weight.data.detach()
        found.extend([weight.shape, weight.dtype, weight.device.type, weight.numel(), repr(layer.weight)])

    assert "brotensor::gguf_dequantize" not in ops_of(ask)
    assert found == [(6, 32), torch.bfloat16, "cpu", 192, "PackedWeight('Q4_0', [6, 32], torch.bfloat16, device='cpu')"]
    assert isinstance(layer, nn.Linear) and isinstance(layer.weight, nn.Parameter) and not layer.weight.requires_grad
    assert layer.to("meta").weight.is_meta


@pytest.mark.parametrize(("qtype", "op"), [("Q4_0", "gguf_linear"), ("int8", "linear_int8w")])
def test_torchs_linear_runs_our_kernel(qtype, op):
    layer, x = linear(qtype, int8_activations=qtype != "int8"), torch.randn(3, 32, requires_grad=True)
    ran = ops_of(lambda: F.linear(x, layer.weight, layer.bias))
    assert f"brotensor::{op}" in ran and not ran & {"brotensor::gguf_dequantize", "aten::addmm"}
    y = F.linear(x, weight=layer.weight, bias=layer.bias)
    assert torch.equal(y, layer(x))
    assert_close(torch.autograd.grad(y.sum(), x)[0], layer.weight.sum(0).expand(3, -1))


@TYPES
def test_a_table_gives_its_rows(qtype):
    table, indices = PackedEmbedding.from_float(nn.Embedding(6, 32), qtype), torch.tensor([[5, 0, 5]])
    assert isinstance(table, nn.Embedding)
    assert torch.equal(table(indices), table.weight[indices])
    assert torch.equal(F.embedding(indices, table.weight), table(indices))
    with pytest.raises((IndexError, RuntimeError)):
        table(torch.tensor([6]))


READS = {
    "sum": lambda w: w + 1,
    "transposed": lambda w: torch.ones(2, 32) @ w.T,
    "slice": lambda w: w[1:3, ::2].clone(),
    "cast": lambda w: w.to(torch.float64),
    "reshaped": lambda w: w.t().reshape(-1) * 1,
    "rows": lambda w: torch.stack(list(w)),
    "list": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(w.detach().numpy()),
    "our op": lambda w: bt.linear(torch.ones(2, 32), w),
    "copied": lambda w: torch.empty(6, 32).copy_(w),
    "written copy": lambda w: w.data.clone().mul_(2),
    "deep copy": lambda w: copy.deepcopy(w).data.mul_(2),
    "pickle": lambda w: pickle.loads(pickle.dumps(w)).data,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READS)
def test_a_read_gives_the_values_and_leaves_it_packed(name, mode):
    layer = linear()
    expected = READS[name](bt.gguf_dequantize(layer.packed, "Q4_0"))
    with mode():
        result = READS[name](layer.weight)
    assert type(result) is torch.Tensor and torch.equal(result, expected) and type(layer) is PackedLinear


def add_to_data(layer):
    layer.weight.data += torch.full((6, 32), 1e-4, requires_grad=True)


def assign_data(layer):
    layer.weight.data = layer.weight.data[:4] * 3


def assign_items(layer):
    layer.weight.data[2, 4:9] = 7


def assign_parameter(layer):
    before = layer.weight
    layer.weight = nn.Parameter(before * 2, False)
    layer.weight.add_(before)


def write_twice_and_read_back(layer):
    weight = layer.weight
    row = weight.data[1]
    weight.data.mul_(2)
    row += weight[0]
    weight.data.copy_(weight + row)


def swap_and_restore(layer):
    weight = layer.weight
    kept = weight.data
    weight.data = torch.zeros(6, 32)
    weight.data = kept


WRITES = {
    **{f.__name__: f for f in (add_to_data, assign_data, assign_items, assign_parameter)},
    **{f.__name__: f for f in (write_twice_and_read_back, swap_and_restore)},
    "init": lambda layer: nn.init.eye_(layer.weight),
    "view of a view": lambda layer: layer.weight.detach().t()[3].fill_(2),
    "one of several views": lambda layer: layer.weight.chunk(3)[1].neg_(),
    "out": lambda layer: torch.mul(layer.weight, 3, out=layer.weight),
    "foreach": lambda layer: torch._foreach_add_([layer.weight, torch.ones(1)], 1),
    "state": lambda layer: layer.load_state_dict({"weight": torch.eye(6, 32), "bias": layer.bias}),
}


@TYPES
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_does_what_it_does_to_a_float_layer(name, mode, qtype):
    layer, theirs = linear(qtype), nn.Linear(32, 6)
    theirs.weight = nn.Parameter(layer.weight.dequantize(), False)
    with mode():
        WRITES[name](layer)
        WRITES[name](theirs)
    assert type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and not layer.weight.requires_grad
    assert torch.equal(layer.weight, theirs.weight) and layer.out_features == len(layer.weight)
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_asking_for_its_gradient_makes_it_a_float_weight_that_trains():
    for ask in (lambda w: w.requires_grad_(), lambda w: setattr(w, "requires_grad", True)):
        ask((layer := linear()).weight)
        layer(torch.ones(32)).sum().backward()
        assert torch.equal(layer.weight.grad, torch.ones(6, 32))


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T])
def test_a_parameter_that_is_made_from_it_is_a_float_copy(view):
    layer = linear()
    parameter = nn.Parameter(view(layer.weight))
    assert type(parameter) is nn.Parameter and parameter.requires_grad and torch.equal(parameter, view(layer.weight))
    parameter.data.zero_()
    assert type(layer) is PackedLinear and layer.weight.any()


def moved(layer):
    weight = layer.weight
    layer.to("meta")
    weight.zero_()


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    ("write", "error", "complaint"),
    [
        (lambda layer: layer.weight.add_(torch.ones(5)), RuntimeError, "must match"),
        (lambda layer: layer.weight.t_(), RuntimeError, "cannot reshape it in place"),
        (lambda layer: layer.weight.numpy().fill(0), ValueError, "read-only"),
        (lambda layer: setattr(layer, "weight", torch.ones(6, 32)), TypeError, "must be a torch.nn.Parameter"),
        (lambda layer: layer.load_state_dict({"weight": torch.ones(6, 8)}), RuntimeError, r"shape \[6, 32\], got"),
        (lambda layer: safetensors.torch.save({"weight": layer.weight}), RuntimeError, "storage"),
        (moved, RuntimeError, "read layer.weight again"),
    ],
)
def test_a_write_that_cannot_be_made_raises_and_leaves_it_packed(write, error, complaint):
    with pytest.raises(error, match=complaint):
        write(layer := linear())
    assert type(layer) is PackedLinear


def test_a_subclass_is_not_stripped_of_its_class():
    class Doubled(PackedLinear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(RuntimeError, match="Doubled: the weight cannot be written"):
        Doubled(32, 6, "Q8_0").weight.data.zero_()


COPIES = {
    "itself": lambda model: model,
    "deep copy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "cast": lambda model: model.half().float(),
    "moved": lambda model: model.to("meta").to_empty(device="cpu"),
}


@TYPES
@pytest.mark.parametrize("how", COPIES)
def test_tied_layers_stay_tied_and_are_written_together(how, qtype):
    table, head = COPIES[how](tied(qtype))
    assert table.weight is head.weight and table.packed is head.packed and table.scales is head.scales
    head.weight.fill_(2)
    assert table.weight is head.weight and torch.equal(table(torch.tensor(3)), torch.full((32,), 2.0))


def test_a_write_does_not_reach_a_copy_and_an_assignment_unties():
    original = tied()
    copy.deepcopy(original)[0].weight.zero_()
    original[1].weight = nn.Parameter(torch.zeros(6, 32))
    assert type(original[0]) is PackedEmbedding and original[0].weight.any()


@pytest.mark.parametrize("keys", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]])
def test_a_float_state_gives_tied_layers_one_float_weight(keys):
    model, weight = tied(), torch.randn(6, 32)
    model.load_state_dict(model.state_dict())
    model.load_state_dict(dict.fromkeys(keys, weight), strict=False)
    assert model[0].weight is model[1].weight and torch.equal(model[0].weight, weight)


@TYPES
def test_assigned_blocks_stay_tied(qtype):
    model, other = tied(qtype), tied(qtype).to("meta")
    other.load_state_dict({key: t.clone() for key, t in model.state_dict().items()}, assign=True)
    assert other[0].weight is other[1].weight and torch.equal(other(torch.arange(6)), model(torch.arange(6)))


def test_a_layer_is_freed_without_the_cycle_collector():
    model = tied()
    assert model[0].weight.t().shape == (32, 6)
    blocks = weakref.ref(model[0].packed)
    gc.disable()
    try:
        del model
        assert blocks() is None
    finally:
        gc.enable()


class ReadsItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, x):
        return self.layer(x.to(self.layer.weight.dtype)) + F.linear(x, self.layer.weight)


@pytest.mark.parametrize("strict", [False, True])
def test_code_that_reads_it_compiles_and_exports_with_ordinary_buffers(strict):
    model, x = ReadsItsWeight(), torch.randn(2, 32)
    program = torch.export.export(model, (x,), strict=strict)
    assert type(program.state_dict["layer.packed"]) is torch.Tensor
    assert_close(program.module()(x), model(x))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), model(x))
    model.layer.weight.data.zero_()
    assert_close(compiled(x), model.layer.bias.expand(2, -1))


@pytest.mark.parametrize("write", [lambda w: w.add_(1), lambda w: w.data.mul_(2), lambda w: w[0].zero_()])
def test_a_compiled_write_raises(write):
    layer = bt.nn.PackedLinear(32, 4, "Q8_0")
    with pytest.raises(RuntimeError, match="cannot mutate tensors with frozen storage"):
        torch.compile(lambda: write(layer.weight), backend="aot_eager")()


def test_a_compiled_assignment_to_data_raises():
    layer = bt.nn.PackedLinear(32, 4, "Q8_0")

    def assign():
        layer.weight.data = torch.ones(4, 32)

    with pytest.raises(RuntimeError, match="cannot be written inside"):
        torch.compile(assign, backend="aot_eager")()


def test_a_write_after_a_graph_break_raises():
    layer = bt.nn.PackedLinear(32, 4, "Q8_0")

    def write():
        weight = layer.weight
        torch._dynamo.graph_break()
        weight.zero_()

    with pytest.raises(RuntimeError, match="cannot mutate tensors with frozen storage"):
        torch.compile(write, backend="aot_eager")()


class UsesItsWeight(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = linear(), use

    def forward(self, x):
        y = self.layer(x)
        return y, self.use(self.layer.weight)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_write_raises_and_one_to_a_copy_does_not(strict, mode):
    x = torch.randn(2, 32)
    with mode():
        for write in (lambda w: w.add_(1), lambda w: w.t()[0].zero_(), lambda w: torch.neg(w * 2, out=w.detach())):
            with pytest.raises(RuntimeError, match="cannot be written inside"):
                torch.export.export(UsesItsWeight(write), (x,), strict=strict)
        model = UsesItsWeight(lambda w: w.double().add_(1))
        assert_close(torch.export.export(model, (x,), strict=strict).module()(x), model(x))
