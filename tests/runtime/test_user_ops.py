"""Ops that users define. Each registration compiles, so the tests share a few."""

import os
import re
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

import brotensor_torch as bt
from brotensor_torch._build import cache, cuda, jit
from brotensor_torch._build.layout import CSRC
from brotensor_torch._ops.pointwise import user as _user_ops
from tests.support.backends import ALL, EMULATED, guard_bands, internal
from tests.support.metal_check import metal_faults
from tests.support.processes import python, run
from tests.support.strategies import FLOATS, assert_agree, broadcasting_to, dtypes, saved_by, shapes, tensors

pytestmark = pytest.mark.usefixtures("empty_cache")

EVERY = [*FLOATS, torch.int32, torch.int64]


def lopsided_backward(ctx, grad):
    a, _ = ctx.saved_tensors
    return 2 * a * grad, -grad


LOPSIDED = bt.BinaryOpConfig(
    "lopsided", "a * a - b  /* a comment */", "(a ^ 1) - b", "-(b - a * a) + 0", EVERY, lopsided_backward
)


@pytest.fixture(scope="session")  # a worker may come back to this file, and a name is registered once
def lopsided():
    return bt.register_binary_op(LOPSIDED)


@pytest.fixture
def declare(lopsided, monkeypatch, request):
    """Registers lopsided's CPU loops under another name, for tests of what Python does around them."""
    formulas = _user_ops._formulas(LOPSIDED)
    monkeypatch.setattr(_user_ops, "_formulas", lambda config: formulas)
    name = re.sub(r"\W", "_", request.node.name)
    return lambda **fields: bt.register_binary_op(bt.BinaryOpConfig(**{"op": name, "cpu": "a"} | fields))


@pytest.mark.parametrize("on", ALL[-3:], ids=str)
@settings(max_examples=80)
@given(st.data(), shapes)
def test_it_broadcasts_and_promotes(lopsided, on, data, shape):
    a, b = (data.draw(tensors(broadcasting_to(shape), dtypes(EVERY, on), on.device)) for _ in range(2))
    dtype = torch.result_type(a, b)
    expected = a.double() * a.double() - b.double() if dtype.is_floating_point else (a ^ 1) - b
    with on.active(), guard_bands():
        assert_agree(lopsided(a, b) + 0, expected.to(dtype) + 0, exact=True)


def test_the_emulator_runs_its_gpu_kernels(lopsided):
    internal.take_launched()
    with EMULATED.active():
        lopsided(torch.ones(2), torch.ones(2)), lopsided(torch.ones(2).int(), 3)
    assert internal.take_launched() == ["Pointwise<UserReal_lopsided>", "PointwiseMixed<UserInteger_lopsided, int>"]


def test_it_is_an_op_a_function_and_a_method(lopsided):
    x = torch.tensor([2.0, 3.0])
    assert torch.ops.brotensor.lopsided(x, x).tolist() == x.lopsided(x).tolist() == [2, 6]
    assert lopsided(x, 1).tolist() == [3, 8] and lopsided(1, x).tolist() == [-1, -2]
    info = bt.op_info("lopsided")
    assert info.schemas == ("brotensor::lopsided(Tensor a, Tensor b) -> Tensor",) and torch.Tag.pointwise in info.tags
    assert info.dtypes == tuple(EVERY) and info.kernels["cpu"] == "kernel"


def test_opcheck_and_gradcheck(lopsided):
    a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 1, 4), (3, 1)))
    for arguments in ((a, b), (torch.arange(4).int(), torch.tensor(2))):
        assert set(torch.library.opcheck(torch.ops.brotensor.lopsided.default, arguments).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(lopsided, (a, b)) and torch.autograd.gradgradcheck(lopsided, (a, b))
    with pytest.raises(NotImplementedError, match="lopsided: a has a tangent"):
        torch.func.jvp(lambda t: lopsided(t, b.detach()), (a.detach(),), (a.detach(),))
    each_samples = torch.vmap(torch.func.grad(lambda t: lopsided(t, b.detach()).sum()))(a.detach())
    torch.testing.assert_close(each_samples, torch.autograd.grad(lopsided(a, b).sum(), a)[0])
    with pytest.raises(NotImplementedError, match="lopsided: a has a tangent"), torch.autograd.forward_ad.dual_level():
        lopsided(torch.autograd.forward_ad.make_dual(a, a.detach()), b)


def test_it_trains_in_one_graph(lopsided):
    def loss(x, bias):
        return (lopsided(x, bias) + x.lopsided(1.5)).square().mean()

    x, bias = torch.randn(5, 4), torch.zeros(4, requires_grad=True)
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for _ in range(20):
        bias.data -= torch.autograd.grad(compiled(x, bias), bias)[0]
    torch.testing.assert_close(bias.data, (2 * x * x - 1.5).mean(0))


def test_bad_input_is_named(lopsided):
    for b, message in (
        (torch.ones(3), r"b must broadcast with a of shape \[2\], got shape \[3\]"),
        (torch.ones(2, dtype=torch.uint8), "a and b must promote to float32 or .* or int64, got uint8"),
        (torch.ones(2, device="meta"), "b must be on cpu like a, got meta"),
        (None, "b must be a tensor or a real number, got None"),
    ):
        with pytest.raises(RuntimeError, match=f"^brotensor::lopsided: {message}"):
            lopsided(torch.ones(2, dtype=torch.uint8), b)


def test_a_device_with_no_kernel_warns_and_runs_it_on_the_cpu(lopsided, monkeypatch):
    monkeypatch.delenv("BROTENSOR_STRICT")
    x, key = torch.tensor([2.0, 3.0]), torch._C.DispatchKey.CompositeExplicitAutograd
    with pytest.warns(RuntimeWarning, match="lopsided runs on the CPU"):
        assert torch.ops.brotensor.lopsided.default._op_dk(key, x, x).tolist() == [2, 6]


@pytest.mark.parametrize("choice", ["inputs", "output", "none", "a", "b", "setup"])
def test_what_is_saved(declare, choice):
    def setup(ctx, inputs, output):
        ctx.save_for_backward(output, inputs[1])

    fields = {"setup_context": setup} if choice == "setup" else {"save_for_backward": choice}
    op = declare(backward=lambda ctx, grad: (grad * len(ctx.saved_tensors), None), **fields)
    a, b = torch.randn(3, requires_grad=True), torch.randn(2, 3)
    y, saved = saved_by(lambda: op(a, b))
    expected = {"inputs": [a, b], "output": [y], "none": [], "a": [a], "b": [b], "setup": [y, b]}[choice]
    y.sum().backward()
    assert saved == [t.data_ptr() for t in expected] and a.grad.tolist() == [2 * len(expected)] * 3


def test_with_no_backward_a_gradient_raises(declare):
    op, x = declare(), torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="b requires a gradient, but this op has none"):
        op(x.detach(), x)
    with torch.no_grad():
        assert op(x, x).tolist() == [0, 0]


def test_a_backward_that_returns_something_else_is_told(declare):
    returned = []
    op, x = declare(backward=lambda ctx, grad: returned.pop()), torch.ones(2, requires_grad=True)
    for value, found in ((x, "Tensor"), ((x, x, x), "3 values"), ((None, x), r"\[2\] for b")):
        returned.append(value)
        with pytest.raises(RuntimeError, match=rf"must return a pair, each None or of shape \[3, 2\], got {found}"):
            op(torch.ones(3, 1), x).sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_backward_reads_its_surroundings_as_it_runs(declare, backend):
    settings = {}
    op = declare(
        backward=lambda ctx, grad: (settings["scale"] * grad * ctx.saved_tensors[0], None), save_for_backward="b"
    )
    a, b = torch.ones(3, requires_grad=True), torch.full((2, 3), 0.5)
    compiled = torch.compile(op, backend=backend, fullgraph=True)
    for scale in (2, 5):
        settings["scale"] = scale
        assert torch.autograd.grad(compiled(a, b).sum(), a)[0].tolist() == [scale] * 3


def test_a_compiled_backward_has_its_context_and_may_use_autograd(declare):
    def setup(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.offset = output.dim()

    def backward(ctx, grad):
        with torch.enable_grad():
            a = ctx.saved_tensors[0].detach().requires_grad_()
            (slope,) = torch.autograd.grad(a.square().sum(), a)
        return grad * slope + ctx.offset, None if ctx.needs_input_grad[1] else "unused"

    op = declare(backward=backward, setup_context=setup)
    a, b = torch.randn(2, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)(a, b).sum().backward()
    torch.testing.assert_close(a.grad, 2 * a + 2)
    assert not b.grad.any()


@pytest.mark.slow
def test_the_disk_cache_follows_an_edited_backward_and_what_it_saves(tmp_path):
    code = """if True:
        import torch, brotensor_torch as bt
        def helper(t):
            return t * {scale}
        backward = lambda ctx, grad: (helper(grad) * ctx.saved_tensors[0], None)
        op = bt.register_binary_op(bt.BinaryOpConfig("edited", "a + b", backward=backward, save_for_backward="{saved}"))
        a = torch.tensor(3.0, requires_grad=True)
        torch.compile(op, fullgraph=True)(a, torch.tensor(7.0)).backward()
        print(int(a.grad))
    """
    for scale, saved, gradient in ((2, "a", "6"), (5, "a", "15"), (5, "b", "35")):
        assert python(code.format(scale=scale, saved=saved), TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) == [gradient]


def test_tensor_methods(declare):
    hypot, x = torch.Tensor.hypot, torch.tensor([3.0])
    declare(op="methodless", tensor_method=False), declare(op="renamed", tensor_method="by_another_name")
    with pytest.warns(UserWarning, match=r"torch\.Tensor\.hypot exists, and stays as it is"):
        declare(op="hypot")
    assert not hasattr(x, "methodless") and not hasattr(x, "renamed") and torch.Tensor.hypot is hypot
    assert x.by_another_name(x).item() == 6


@pytest.mark.parametrize(
    "fields",
    [
        *({"op": name} for name in ("add", "rms_norm", "name", "two words", "class", "größe", "a.b", "", None)),
        *({"cpu": text} for text in (" ", None, "a × b", "a // b")),
        {"gpu": ""},
        {"gpu": "a // b"},
        {"cpu_int32": "a // b"},
        *({"dtypes": dtypes} for dtypes in ((), torch.float32, [torch.int8], ["float32"])),
        {"cpu_int32": "a", "dtypes": [torch.float32]},
        {"backward": "a"},
        {"setup_context": print},
        {"save_for_backward": "all"},
        *({"tensor_method": name} for name in ("add", "two words", 1)),
    ],
    ids=ascii,
)
def test_a_bad_field_is_named(fields):
    field, value = next(iter(fields.items()))
    with pytest.raises(ValueError, match=f"register_binary_op: {field} must .*, got {re.escape(repr(value))}"):
        bt.register_binary_op(bt.BinaryOpConfig(**{"op": "refused", "cpu": "a"} | fields))
    assert not hasattr(torch.ops.brotensor, "refused")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"cpu": "a + c"}, r"cpu:1:\d+: error: .*\bc\b"),
        ({"cpu": "a", "gpu": "a % b"}, r"gpu:1:\d+: error: invalid operands"),
    ],
)
def test_a_bad_expression_raises_with_the_compilers_message_and_leaves_nothing(fields, said, empty_cache):
    before = sorted(empty_cache.rglob("*.*"))
    with pytest.raises(RuntimeError, match=f"(?s)^brotensor::broken: an expression does not compile.*{said}"):
        bt.register_binary_op(bt.BinaryOpConfig("broken", **fields))
    assert not hasattr(torch.ops.brotensor, "broken") and not hasattr(torch.Tensor, "broken")
    assert sorted(empty_cache.rglob("*.*")) == before


def test_a_cache_that_cannot_be_written_and_a_missing_compiler_are_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BROTENSOR_CACHE", str(tmp_path / "file"))
    with pytest.raises(RuntimeError, match="Set BROTENSOR_CACHE to a writable folder"):
        bt.register_binary_op(bt.BinaryOpConfig("unbuilt", "a"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"unbuilt: .* 'no-such-compiler' was not found"):
        bt.register_binary_op(bt.BinaryOpConfig("unbuilt", "a"))


def test_only_its_owner_can_write_to_the_cache_and_an_open_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("BROTENSOR_CACHE", str(tmp_path / "new/cache"))
    umask = os.umask(0)
    try:
        bt.register_binary_op(bt.BinaryOpConfig("guarded", "a", dtypes=[torch.float32]))
    finally:
        os.umask(umask)
    made = list(tmp_path.rglob("*"))
    assert any(path.suffix == ".so" for path in made) and not any(path.stat().st_mode & 0o022 for path in made)

    (tmp_path / "new/cache").chmod(0o777)
    with pytest.raises(RuntimeError, match=r"exposed: .* every user can write to .*new/cache\. Run `chmod"):
        bt.register_binary_op(bt.BinaryOpConfig("exposed", "a"))
    # As in /tmp, where another user could have made our folder first.
    (tmp_path / "new/cache").chmod(0o1777)
    library = next(tmp_path.rglob("*.so"))
    cache.refuse_if_exposed(library)
    if os.geteuid() == 0:
        os.chown(library.parent, 1, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(cache.UnsafeCache, match="another user made"):
        cache.refuse_if_exposed(library)


def test_the_example_runs_over_a_damaged_cache_and_a_new_process_then_needs_no_compiler():
    config = bt.BinaryOpConfig("magnitude", "sqrt(a * a + b * b)")
    internal.limit_instruction_set(3)
    library = jit.for_cpu(_user_ops._formulas(config).cpu_unit(), internal.instruction_set()).path
    library.parent.mkdir(exist_ok=True)
    library.write_text("not a library")
    done = run("examples/custom_op.py")
    assert done.stdout.endswith("int32, as a method: [12, 13]\nheights: [1.0, 2.0, 3.0]\n"), done.stderr
    assert library.stat().st_size > 1000

    code = """if True:
        import sys, torch, brotensor_torch as bt
        op = bt.register_binary_op(bt.BinaryOpConfig("magnitude", "sqrt(a * a + b * b)"))
        print(op(torch.tensor(3.0), 4).item(), *(m for m in ("torch._dynamo", "setuptools") if m in sys.modules))
    """
    assert python(code, CXX="no-such-compiler") == ["5.0"]


@pytest.mark.compilers
def test_nvcc_and_metal_take_every_documented_function(tmp_path):
    calls = [
        f"{name}(a)"
        for name in [
            "sqrt",
            "exp",
            "exp2",
            "log",
            "log2",
            "sin",
            "cos",
            "tanh",
            "floor",
            "ceil",
            "trunc",
            "rint",
            "abs",
        ]
    ]
    calls += [f"{name}(a, b) + {name}(a, 2)" for name in ["pow", "fmod", "atan2", "copysign", "min", "max"]]
    text = " + ".join(calls) + " + (isnan(float(a)) || isinf(float(b)) ? 1 : 0)"
    config = bt.BinaryOpConfig("everything", text, dtypes=EVERY)
    bt.register_binary_op(config)
    kernels = [name for name in internal.kernel_names() if "_everything" in name]
    assert [metal_faults(internal.metal_source(kernel, True)) for kernel in kernels] == [[]] * 4

    unit = jit.for_cuda(_user_ops._formulas(config).gpu_unit())
    (source := tmp_path / "op.cu").write_text(unit.text)
    flags = [*COMMON_NVCC_FLAGS, *unit.flags, "-arch=sm_80", f"-I{CSRC}", "-Xcompiler=-fPIC"]
    command = [cuda.find_toolkit().home / "bin/nvcc", *flags, "-c", source, "-o", tmp_path / "op.o"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
