"""Exported programs: saved, loaded in another process, packaged by AOTInductor, and kept from earlier releases."""

import copy
import io
import re
import zipfile

import pytest
import torch
from torch.export import Dim

import brotensor_torch as bt
from brotensor_torch._testing.compare import typical
from brotensor_torch._testing.entry import Make
from tests.support import programs
from tests.support.processes import ROOT, run
from tests.support.programs import MODELS, Calls, outcome, reloaded
from tests.support.table import FAMILIES, PUBLIC

SLOW = pytest.mark.slow

# Nothing in it knows the model.
LOADER = """
import sys, torch, brotensor_torch
from torch.utils._pytree import tree_leaves
for path in sys.argv[1:]:
    function = torch._inductor.aoti_load_package(path) if "package" in path.split("/")[-1] else torch.export.load(path).module()
    for inputs, expected in torch.load(path + ".calls"):
        with torch.no_grad():
            torch.testing.assert_close(tree_leaves((function(*inputs), inputs)), expected, msg=lambda m: f"{path}: {m}")
        print("agrees")
"""


def exported(model, strict=False):
    """Ops that write need no_grad, as they do when called. The other models keep their gradients."""
    with torch.set_grad_enabled(not isinstance(model, programs.Decode | programs.Recurrent)):
        return torch.export.export(
            copy.deepcopy(model), model.inputs(3, 5), dynamic_shapes=model.dynamic, strict=strict
        )


def assert_run_elsewhere(files):
    """At other sizes than were traced, one call after another, so that a module's state counts."""
    for path, model in files.items():
        model = copy.deepcopy(model)
        calls = [model.inputs(*sizes) for sizes in ((2, 9), (5, 2), (1, 4))]
        torch.save([(inputs, outcome(model, inputs)) for inputs in calls], f"{path}.calls")
    done = run("-c", LOADER, *files)
    assert done.stdout.split() == ["agrees"] * 3 * len(files), done.stderr


def packaged(program, path):
    with torch.no_grad():
        return torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def our_ops_in(program):
    return set(re.findall(r"brotensor\.(\w+)", str(program.graph)))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=SLOW)])
def test_models_are_saved_and_run_in_another_process(strict, tmp_path):
    files = {}
    for model in (kind() for kind in MODELS):
        program = exported(model, strict)
        for name, each in (("traced", program), ("functional", program.run_decompositions())):
            assert our_ops_in(each) and not [op for op in our_ops_in(each) if op.startswith("_")]
            files[path := tmp_path / f"{type(model).__name__} {name}.pt2"] = model
            torch.export.save(each, path)
    assert_run_elsewhere(files)


@pytest.mark.parametrize(
    "kind",
    [kind if kind in (programs.Decode, programs.Arguments) else pytest.param(kind, marks=SLOW) for kind in MODELS],
)
def test_a_package_runs_in_another_process(kind, tmp_path):
    model = kind()
    assert_run_elsewhere({packaged(exported(model, strict=True), tmp_path / "package.pt2"): model})


@SLOW
@pytest.mark.parametrize("decomposed", [True, False])
def test_a_package_fuses_as_the_switch_says(decomposed, tmp_path):
    model = programs.Llama()
    with bt.set_decompositions(decomposed):
        path = packaged(exported(model), tmp_path / "package.pt2")
    with zipfile.ZipFile(path) as archive:
        text = "".join(archive.read(name).decode() for name in archive.namelist() if name.endswith("wrapper.json"))
    assert "brotensor::rms_norm" in text and ("brotensor::swiglu" in text) != decomposed
    assert_run_elsewhere({path: model})


class Steps(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = programs.weights((3, 4))

    def forward(self, grad):
        bt.xavier_init(self.weights[0], torch.tensor([1, 2]))
        bt.sgd_step(self.weights, [grad], [], 0.5, 0.0)
        return self.weights[0] * 1


@pytest.mark.parametrize("how", ["export", "compile"])
def test_writes_to_parameters_need_no_block_of_their_own(how):
    model, grad = Steps(), torch.randn(3, 4)
    if how == "export":
        traced = reloaded(torch.export.export(copy.deepcopy(model), (grad,))).module()
    else:
        traced = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    expected = bt.xavier_init(torch.empty(3, 4), torch.tensor([1, 2])) - 0.5 * grad
    for each in (traced, model):
        assert torch.equal(each(grad), expected) and torch.equal(next(each.parameters()), expected)


def family_calls(family, function_of, count):
    cases = [(e, s) for e in PUBLIC if e.family == family for s in [*typical(e, Make(torch.float32))][:count]]
    return Calls([function_of(entry) for entry, _ in cases], [sample for _, sample in cases])


def any_sizes(calls):
    return ([[Dim.AUTO if size > 1 else None for size in t.shape] for t in calls.example[0]],)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_function_is_exported_saved_and_loaded(family):
    calls = family_calls(family, lambda entry: getattr(bt, entry.function_name), 1)
    program = reloaded(torch.export.export(calls, calls.example))
    actual, expected = (outcome(f, calls.example) for f in (program.module(), calls))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@SLOW
@pytest.mark.parametrize("family", FAMILIES)
def test_every_op_is_made_functional_and_packaged_with_dynamic_shapes(family, tmp_path):
    calls = family_calls(family, lambda entry: entry.op, None)
    program = torch.export.export(calls, calls.example, dynamic_shapes=any_sizes(calls), strict=True)
    with bt.set_decompositions(False):
        package = torch._inductor.aoti_load_package(packaged(program, tmp_path / "package.pt2"))
    for function in (reloaded(program.run_decompositions()).module(), package):
        torch.testing.assert_close(outcome(function, calls.example), outcome(calls, calls.example), equal_nan=True)


@pytest.mark.parametrize("path", sorted((ROOT / "tests/released").glob("*.zip")), ids=lambda path: path.stem)
def test_a_program_of_an_earlier_release_gives_what_it_gave(path):
    if torch.__version__ < (writer := path.stem.partition("-torch-")[2]):
        pytest.skip(f"torch does not promise to read what torch {writer} wrote")
    with zipfile.ZipFile(path) as archive:
        program, (returned, written) = (
            load(io.BytesIO(archive.read(name)))
            for load, name in ((torch.export.load, "program.pt2"), (torch.load, "expected.pt"))
        )
    (inputs,), _ = program.example_inputs
    expected = [*returned, *(written.get(i, t) for i, t in enumerate(inputs))]
    assert len(our_ops_in(program)) > 150
    torch.testing.assert_close(outcome(program.module(), (inputs,)), expected, equal_nan=True)


def test_without_the_import_loading_names_an_op_and_works_after_it(tmp_path):
    torch.export.save(torch.export.export(bt.nn.RMSNorm(4), (torch.ones(2, 4),)), path := tmp_path / "norm.pt2")
    code = f"""
import torch
try:
    torch.export.load({str(path)!r})
except RuntimeError:
    import brotensor_torch
    print(torch.export.load({str(path)!r}).module()(torch.ones(2, 4)).sum().round().item())
"""
    done = run("-c", code)
    assert done.stdout.split() == ["8.0"] and "torch.ops.brotensor.rms_norm.default" in done.stderr


def test_an_exported_program_holds_only_public_ops():
    class Block(torch.nn.Linear):
        def forward(self, x):
            return bt.swiglu(bt.linear(bt.rms_norm(x, self.bias), self.weight, None, "gelu"))

    block = Block(8, 8)
    program = torch.export.export(block, (torch.randn(3, 8),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    calls = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert calls == [f"brotensor.{name}.default" for name in ("rms_norm", "linear", "swiglu")]
    x = torch.randn(5, 8)
    assert torch.equal(program.module()(x), block(x))
