import copy
import io
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import brotensor_torch as bt
from tests.support.contract import assert_expected_inline, contract

KINDS = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adam", {"weight_decay": 0.1, "maximize": True}),
        ("AdamW", {"betas": (0.8, 0.99), "fused": True}),
    ],
)


def made(package, name, device="cpu", **options):
    torch.manual_seed(1)
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    first, *rest = (torch.nn.Parameter(t.to(device)) for t in (image, torch.randn(7), torch.randn(()), torch.randn(3)))
    return getattr(package.optim, name)([{"params": [first], "lr": 0.05}, {"params": rest}], lr=0.01, **options)


def parameters(optimiser):
    return [p for group in optimiser.param_groups for p in group["params"]]


def run(optimiser, steps, step=None, schedule=None):
    """The last parameter never gets a gradient."""
    for _ in range(steps):
        for p in parameters(optimiser)[:-1]:
            p.grad = p.detach().sin() + 0.1
        (step or optimiser.step)()
        if schedule:
            schedule.step()
    return parameters(optimiser), optimiser.state_dict()["state"]


@KINDS
def test_it_is_torchs(backend, name, options):
    ours, theirs = (made(package, name, backend.device, **options) for package in (bt, torch))
    assert_close(run(ours, 20), run(theirs, 20))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@KINDS
@pytest.mark.parametrize(("first", "second"), [(bt, torch), (torch, bt), (bt, bt)])
def test_a_stored_state_loads_either_way(name, options, first, second):
    source, target = made(first, name, **options), made(second, name)
    run(source, 3)
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for to, given in zip(parameters(target), parameters(source), strict=True):
        to.data.copy_(given)
    assert_close(run(target, 3), run(copy.deepcopy(source), 3))


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("AdamW", {})])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_compiled_step_follows_a_scheduler_without_recompiling(name, options, compiler):
    ours, theirs = (made(package, name, **options) for package in (bt, torch))
    schedules = [torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=10) for optimiser in (ours, theirs)]
    # Dynamo will not trace the wrapper that a scheduler puts on the instance, which only notes that it was called.
    function = (lambda: type(ours).step(ours)) if compiler == "inductor" else ours.step
    step = torch.compile(
        function, backend=(counter := CompileCounterWithBackend(compiler)), fullgraph=compiler == "inductor"
    )
    assert_close(run(ours, 8, step, schedules[0]), run(theirs, 8, None, schedules[1]))
    assert counter.frame_count == 1


def set_in_groups(**values):
    def change(optimiser, step):
        for group in optimiser.param_groups:
            group.update({name: listed[step] for name, listed in values.items()})

    return change


def replace_groups(optimiser, step):
    optimiser.param_groups = [group | {"lr": 0.1 / (step + 1)} for group in optimiser.param_groups[::-1]]


def replace_a_group(optimiser, step):
    optimiser.param_groups[1] = optimiser.param_groups[1] | {"lr": 0.1 / (step + 1)}


def add_a_group(optimiser, step):
    if step == 2:
        group = optimiser.param_groups[1]
        optimiser.param_groups.append(group | {"lr": 0.5, "params": [group["params"].pop(0)]})


def forget_the_state(optimiser, step):
    if step == 2:
        optimiser.state.clear()


CHANGES = {
    "lr": ("SGD", set_in_groups(lr=[0.3, 0.2, 0.1, 0.05])),
    "momentum through zero": ("SGD", set_in_groups(momentum=[0.9, 0.8, 0, 0.9])),
    "momentum from zero": ("SGD", set_in_groups(momentum=[0, 0, 0.5, 0.9])),
    "weight decay": ("SGD", set_in_groups(weight_decay=[0.1, 0.2, 0.3, 0.0])),
    "betas": ("AdamW", set_in_groups(betas=[(0.5, 0.6), (0.7, 0.8), (0.9, 0.9), (0.1, 0.99)])),
    "lr as a tensor": ("AdamW", set_in_groups(lr=[0.3, torch.tensor(0.2), torch.tensor(0.4), 0.1])),
    "all groups": ("AdamW", replace_groups),
    "one group": ("SGD", replace_a_group),
    "a new group": ("SGD", add_a_group),
    "the state": ("AdamW", forget_the_state),
}


BEFORE, INSIDE = "before a compiled step", "inside a compiled step"
# Each compiles up to four times, so the default run takes one of each kind.
QUICK = {("lr", INSIDE), ("all groups", INSIDE), ("all groups", BEFORE), ("momentum through zero", BEFORE)}


@pytest.mark.parametrize(
    ("case", "where"),
    [
        pytest.param(case, where, marks=() if where == "eager" or (case, where) in QUICK else pytest.mark.slow)
        for case in CHANGES
        for where in ("eager", BEFORE, INSIDE)
    ],
)
def test_a_step_follows_every_change_to_its_groups(case, where):
    name, change = CHANGES[case]
    ours, theirs = (made(package, name, **{"momentum": 0.9} if name == "SGD" else {}) for package in (bt, torch))
    mine, others, inside = parameters(ours), parameters(theirs), where == INSIDE

    def step(number):
        if inside:
            change(ours, number)
        type(ours).step(ours)

    if where != "eager":
        step = torch.compile(step, backend="aot_eager", fullgraph=not (inside and change is replace_groups))
    for number in range(4):
        for p in mine[:-1] + others[:-1]:
            p.grad = p.detach().sin() + 0.1
        change(theirs, number)
        theirs.step()
        if not inside:
            change(ours, number)
        step(number if inside else None)
        assert_close(mine, others)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_inductor_follows_rates_that_the_compiled_function_is_given(name):
    ours, theirs = (made(package, name) for package in (bt, torch))

    def step(optimiser, lr, weight_decay):
        for group in optimiser.param_groups:
            group["lr"], group["weight_decay"] = lr, weight_decay
        type(optimiser).step(optimiser)

    compiled = torch.compile(step, fullgraph=True)
    for rates in [(0.1, 0.1), (0.2, 0.1), (0.3, 0.1), (0.4, 0.2), (0.5, 0.3), (0.1, 0.4)]:
        assert_close(run(ours, 1, partial(compiled, ours, *rates)), run(theirs, 1, partial(step, theirs, *rates)))


def test_two_steps_in_one_graph_each_have_their_rate():
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad, optimiser = torch.ones(1), bt.optim.SGD([weight], lr=1.0)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def steps():
        for _ in range(2):
            type(optimiser).step(optimiser)
            optimiser.param_groups[0]["lr"] /= 2

    for _ in range(3):
        steps()
    assert weight.item() == -2 + 1 / 32


def test_a_compiled_step_refuses_an_option_that_is_set_later():
    ours = made(bt, "AdamW")
    step = torch.compile(ours.step, backend="aot_eager")
    run(ours, 1, step)
    ours.param_groups[1]["amsgrad"] = True
    with pytest.raises(NotImplementedError, match="AdamW: amsgrad is not supported"):
        run(ours, 1, step)


@pytest.mark.parametrize(
    ("name", "option"), [("SGD", "dampening"), ("Adam", "amsgrad"), ("AdamW", "amsgrad"), ("SGD", "differentiable")]
)
def test_an_option_that_is_lacking_is_refused_wherever_it_comes(name, option):
    ours, theirs = made(bt, name), made(torch, name, **{option: True})
    run(ours, 1)
    before = copy.deepcopy(ours.state_dict())
    for call in (
        lambda: made(bt, name, **{option: True}),
        lambda: ours.load_state_dict(theirs.state_dict()),
        lambda: ours.add_param_group({"params": [torch.zeros(1)], option: True}),
    ):
        with pytest.raises(NotImplementedError, match=f"{name}: {option} is not supported"):
            call()
    assert ours.state_dict()["param_groups"] == before["param_groups"]
    assert_close(ours.state_dict()["state"], before["state"])


def test_a_closure_runs_with_gradients_and_a_hook_once():
    weight, calls = torch.nn.Parameter(torch.ones(3)), []
    optimiser = bt.optim.SGD([weight], lr=0.5)
    optimiser.register_step_post_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        assert optimiser.step(lambda: weight.sum().backward() or 7) == 7
    assert weight.tolist() == [0.5] * 3 and calls == [1]


def test_a_grad_scaler_unscales_also_after_a_fused_state_was_loaded():
    weight, scaler = torch.nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu")
    optimiser = bt.optim.SGD([weight], lr=0.5, fused=True)
    optimiser.load_state_dict(optimiser.state_dict())
    scaler.scale(weight.sum()).backward()
    scaler.step(optimiser)
    assert weight.tolist() == [0.5] * 3


def test_a_refused_step_changes_nothing():
    table = torch.nn.Embedding(4, 3, sparse=True)
    before, optimiser = table.weight.clone(), bt.optim.Adam(table.parameters())
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="adam_step: grads must be a dense tensor"):
        optimiser.step()
    assert torch.equal(table.weight, before) and optimiser.state[table.weight]["step"] == 0


def test_contracts():
    assert_expected_inline(
        contract("sgd_step") + "\n" + contract("adam_step"),
        """\
brotensor::sgd_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] velocities, Tensor lr, Tensor momentum, float weight_decay=0., bool nesterov=False, bool maximize=False) -> ()
params must be float32, float16, bfloat16 or float64, got int64
params is written, so its elements must not share memory, got strides [0, 1]
params is written, so it must not share memory with another of them
grads must have a tensor for each of the 2 params, got 1
grads must have shape [7], got [8]
velocities must be float32, float16 or bfloat16 beside float32 params, got int64
velocities is written, so it must not share memory with grads
lr must be one number, got shape [2]
lr must be finite and at least 0, got -1
weight_decay must be finite and at least 0, got nan
momentum must be 0 when there are no velocities, got 0.899999976158142
brotensor::adam_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, Tensor[] steps, Tensor lr, Tensor beta1, Tensor beta2, float eps=1e-08, float weight_decay=0., bool decoupled=False, bool maximize=False) -> ()
params must be float32, float16, bfloat16 or float64, got int64
params is written, so its elements must not share memory, got strides [0, 1]
params is written, so it must not share memory with another of them
grads must have a tensor for each of the 2 params, got 1
grads must have shape [7], got [8]
exp_avg_sqs must be float32, float16 or bfloat16 beside float32 params, got int64
exp_avg_sqs is written, so it must not share memory with grads
lr must be one number, got shape [2]
lr must be finite and at least 0, got -1
weight_decay must be finite and at least 0, got nan
steps must have a tensor for each of the 2 params, got 0
steps must be finite and at least 1, got 0
beta2 must be at least 0 and below 1, got 1
eps must be finite and at least 0, got -1""",
    )


@pytest.mark.parametrize(("name", "value"), [("lr", -1), ("lr", torch.nan), ("beta1", 1), ("beta2", -1), ("steps", 0)])
def test_a_setting_on_the_device_is_refused_when_it_is_out_of_range(strict_backend, name, value):
    settings = {"steps": 1, "lr": 0.1, "beta1": 0.9, "beta2": 0.99} | {name: value}
    steps, *others = (torch.tensor([float(number)]) for number in settings.values())
    param, *states = torch.ones(4, 1, 5).clone().unbind()
    with pytest.raises(RuntimeError, match=f"adam_step: {name} must be (finite and )?at least"):
        bt.adam_step([param], *([t] for t in states), [steps], *others)
    assert (param == 1).all()
