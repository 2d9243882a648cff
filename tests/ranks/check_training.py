"""Whole models, under each kind of parallelism, against one process."""

import copy
import re
from collections import Counter

import parallel
import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel as styles
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import brotensor_torch as bt
from brotensor_torch.distributed import ColwiseParallel, RowwiseParallel
from tests.support.models import decoder
from tests.support.sharding import S0, S1, THOROUGH, P, R, assert_same, collectives, run, spread, whole

OPTIMISERS = {
    "AdamW": lambda package, parameters: package.AdamW(parameters, lr=0.01, eps=1e-3),
    "SGD": lambda package, parameters: package.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1),
}


def assert_trains_alike(model, alone, optimiser, share):
    """`share` gives this rank's input, of which the loss is a mean."""
    ours, theirs = (
        OPTIMISERS[optimiser](bt.optim, model.parameters()),
        OPTIMISERS[optimiser](torch.optim, alone.parameters()),
    )
    for x in torch.randn(3, 4, 8, 32, dtype=torch.float64):
        whole(model(share(x))).square().mean().backward()
        alone(x).square().mean().backward()
        assert_same([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])
        for each in (ours, theirs):
            each.step()
            each.zero_grad()
    assert_same(list(model.parameters()), list(alone.parameters()))
    for mine, reference in zip(model.parameters(), alone.parameters(), strict=True):
        assert_same(
            [ours.state[mine][name] for name in theirs.state[reference]], list(theirs.state[reference].values())
        )


def two_equal_blocks():
    block = parallel.Block(32, 8, 4, 37).double()
    return block, copy.deepcopy(block)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard], ids=["DDP", "FSDP2"])
def test_data_parallel(wrap, optimiser, line):
    block, alone = two_equal_blocks()
    block.mlp.down = bt.nn.LoRALinear(block.mlp.down, 1)  # of which one rank gets nothing
    block.mlp.down.requires_grad_()
    alone.mlp.down = copy.deepcopy(block.mlp.down)
    model = fully_shard(block, mesh=line) if wrap is fully_shard else wrap(block)
    assert_trains_alike(model, alone, optimiser, lambda x: x.chunk(line.size())[line.get_rank()])


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard], ids=["DDP", "FSDP2"])
def test_data_parallel_over_packed_weights(wrap, line):
    alone, x = convert(parallel.Block(), "packed LoRA"), torch.randn(4, 8, 128)
    model = fully_shard(copy.deepcopy(alone), mesh=line) if wrap is fully_shard else wrap(copy.deepcopy(alone))
    model(x.chunk(line.size())[line.get_rank()]).square().mean().backward()
    alone(x).square().mean().backward()
    assert_same(*([p.grad for p in each.parameters() if p.requires_grad] for each in (model, alone)))


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_tensor_parallel(optimiser, line):
    block, alone = two_equal_blocks()
    parallel.parallelize(block, line)
    assert_trains_alike(block, alone, optimiser, lambda x: spread(x, line, S1))


def test_fsdp_over_tensor_parallel(grid):
    block, alone = parallel.Block(32, 8, 4, 40).double(), parallel.Block(32, 8, 4, 40).double()
    alone.load_state_dict(block.state_dict())
    parallel.parallelize(block, grid["tensor"])
    fully_shard(block, mesh=grid["data"])
    rows = grid["data"].size(), grid["data"].get_local_rank()
    assert_trains_alike(block, alone, "AdamW", lambda x: spread(x.chunk(rows[0])[rows[1]], grid["tensor"], S1))


def convert(block, kind):
    if kind not in ("float", "LoRA"):
        bt.quantize_(block, "int8" if kind == "int8" else "Q4_0")
    for layer in (block.attention, block.mlp) if "LoRA" in kind else ():
        for name, child in layer.named_children():
            setattr(layer, name, bt.nn.LoRALinear(child, 2))
            torch.nn.init.normal_(getattr(layer, name).up, std=0.1)
    return block


def outcome(block, x, upstream):
    leaves = [x := x.detach().requires_grad_(), *(p for p in block.parameters() if p.requires_grad)]
    with collectives() as forward:
        y = block(x)
    with collectives() as backward:
        y.backward(upstream)
    return (y, [t.grad for t in leaves]), forward, backward


@pytest.mark.parametrize("kind", ["float", "int8", "Q4_0", "LoRA", "packed LoRA"])
def test_a_llama_block_gathers_and_scatters_twice_each_way(kind, line):
    alone, (x, upstream) = convert(parallel.Block(), kind), torch.randn(2, 2, 8, 128)
    parallel.parallelize(block := copy.deepcopy(alone), line)
    actual, forward, backward = outcome(block, spread(x, line, S1), spread(upstream, line, S1))
    assert_same(actual, outcome(alone, x, upstream)[0])
    # A replicated LoRA factor's gradient needs one sum. Packed layers take it on the narrow activations, and float ones in the step.
    sums = Counter(all_reduce=5 if kind == "packed LoRA" else 0)
    assert forward == Counter(all_gather=2, reduce_scatter=2) and backward == forward + sums
    assert actual[1][1].placements == (P,)  # the first norm's weight


def test_a_split_packed_model_takes_and_gives_the_state_of_a_whole_one(line):
    alone, block = (convert(parallel.Block(), "packed LoRA") for _ in range(2))
    parallel.parallelize(block, line)
    set_model_state_dict(block, alone.state_dict(), options=StateDictOptions(full_state_dict=True))
    gathered = get_model_state_dict(block, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(gathered, alone.state_dict(), rtol=0, atol=0)
    assert block.mlp.down.base.packed.placements == (S1,)


def test_torchs_own_styles_with_local_tensors_between_the_layers(line):
    alone, x = two_equal_blocks()[0], torch.randn(2, 7, 32, dtype=torch.float64)
    alone.mlp = parallel.FeedForward(32, 40).double()
    columns, rows = styles.ColwiseParallel(), styles.RowwiseParallel()
    plan = {"attention.[qkv]": columns, "attention.out": rows, "mlp.gate": columns, "mlp.up": columns, "mlp.down": rows}
    block = styles.parallelize_module(copy.deepcopy(alone), line, plan)
    actual, forward, _ = outcome(block, x, x.cos())
    assert forward == {"all_reduce": 2}
    assert_same(actual, outcome(alone, x, x.cos())[0])


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_a_packed_table(style, line):
    alone, indices = bt.nn.PackedEmbedding.from_float(torch.nn.Embedding(11, 128), "Q8_0"), torch.randint(11, (3, 5))
    table = styles.parallelize_module(copy.deepcopy(alone), line, style(input_layouts=R, output_layouts=R))
    with collectives() as found:
        assert torch.equal(table(indices), alone(indices))
    assert found.total() == 1 and table.packed.to_local().numel() < alone.packed.numel()
    assert torch.equal(table.weight.dequantize().full_tensor(), alone.weight)


def test_fsdp_leaves_packed_weights_whole(line):
    alone, x = convert(parallel.Block(), "packed LoRA"), torch.randn(2, 8, 128)
    fully_shard(block := copy.deepcopy(alone), mesh=line)
    for model in (block, alone):
        model(x).sum().backward()
    base = block.mlp.down.base
    assert type(base.packed) is torch.Tensor and torch.equal(base.weight, alone.mlp.down.base.weight)
    torch.testing.assert_close(block.mlp.down.up.grad.full_tensor(), alone.mlp.down.up.grad)


def test_torchs_own_styles_split_the_blocks_which_then_cannot_be_written(line):
    alone = bt.quantize_(torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.Linear(128, 8)), "Q8_0")
    plan, x = {"0": styles.ColwiseParallel(), "1": styles.RowwiseParallel()}, torch.randn(3, 32)
    split = styles.parallelize_module(copy.deepcopy(alone), line, plan)
    assert [layer.packed.placements for layer in split] == [(S0,), (S1,)]
    torch.testing.assert_close(split(x), alone(x))
    with pytest.raises(RuntimeError, match="the weight cannot be written"):
        split[0].weight.data.zero_()


def test_a_style_refuses_to_cut_a_block(line):
    layer = bt.nn.PackedLinear(256, 4, "Q4_K")
    with pytest.raises(
        ValueError, match=r"RowwiseParallel: \d ranks cannot share rows of 256 values in whole Q4_K blocks"
    ):
        styles.parallelize_module(layer, line, RowwiseParallel())
    assert type(layer.packed) is torch.Tensor


def test_a_step_refuses_state_that_lies_elsewhere_and_takes_plain_parameters_too(line):
    params = [spread(torch.ones(4, 4), line, S0), torch.ones(3)]
    grads, velocities = [spread(torch.ones(4, 4), line, P), torch.ones(3)], [torch.zeros_like(p) for p in params]
    with pytest.raises(
        RuntimeError, match=r"sgd_step: velocities\[0\] must be a DTensor .*Shard\(dim=0\).*, got .*Shard\(dim=1\)"
    ):
        bt.sgd_step(params, grads, [velocities[0].redistribute(placements=[S1]), velocities[1]], 0.25, 0.5)
    with pytest.raises(RuntimeError, match=r"sgd_step: grads must have 2 tensors like params, got 1"):
        bt.sgd_step(params, grads[:1], velocities, 0.25, 0.5)
    bt.sgd_step(params, grads, velocities, 0.25, 0.5)
    assert all((p == 0.75).all() for p in whole(params))


def test_autocast_and_checkpointing(line):
    def function(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(lambda: bt.tanh(bt.linear(bt.rms_norm(x), weight)), use_reentrant=False)

    plain = {"x": torch.randn(5, 8), "weight": torch.randn(7, 8)}
    placed = {"x": spread(plain["x"], line, R), "weight": spread(plain["weight"], line, S0)}
    actual, expected = (run(function, arguments, ["weight"]) for arguments in (placed, plain))
    assert actual[0][0].dtype == torch.bfloat16
    assert_same(actual, expected)


def test_a_compiled_block_and_step(line):
    block, alone = two_equal_blocks()
    parallel.parallelize(block, line)
    optimisers = [bt.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3) for each in (block, alone)]
    x = torch.randn(2, 8, 32, dtype=torch.float64)
    torch.compile(block, backend="aot_eager", fullgraph=True)(spread(x, line, S1)).full_tensor().sum().backward()
    torch.compile(optimisers[0].step, backend="aot_eager")()
    alone(x).sum().backward()
    optimisers[1].step()
    assert f"on rank {line.get_rank()};" in torch.compiler.config.cache_key_tag
    assert_same(list(block.parameters()), list(alone.parameters()))


@pytest.mark.skipif(not THOROUGH, reason="compiles C++")
def test_a_users_op(line):
    config = bt.BinaryOpConfig(
        op="lean",
        cpu="a * b + a",
        backward=lambda ctx, grad: (grad * (ctx.saved_tensors[1] + 1), grad * ctx.saved_tensors[0]),
    )
    lean, plain = bt.register_binary_op(config), {"a": torch.randn(5, 3), "b": torch.randn(3)}
    with collectives() as found:
        actual = run(lean, {"a": spread(plain["a"], line, S0), "b": spread(plain["b"], line, R)}, "ab")
    assert not found
    assert_same(actual, run(lean, plain, "ab"))
    compiled = torch.compile(lean, backend="aot_eager", fullgraph=True)
    sharded = {"a": spread(plain["a"], line, S0), "b": spread(plain["b"], line, R)}
    assert_same(run(compiled, sharded, "ab"), run(lean, plain, "ab"))
    assert "; process " in torch.compiler.config.cache_key_tag


@pytest.mark.skipif(not THOROUGH, reason="compiles C++")
def test_a_compiled_call_is_each_ranks_own_even_from_a_shared_cache(line):
    def function(x, weight, bias, q):
        return bt.rms_norm(bt.linear(x, weight, bias)), bt.flash_attention(bt.rope(q), q, q, causal=True)

    plain = [
        t.requires_grad_() for t in (torch.randn(3, 8), torch.randn(5, 8), torch.randn(5), torch.randn(1, 8, 2, 4))
    ]
    placed = [spread(t, line, p).requires_grad_() for t, p in zip(plain, (S1, S1, R, S1), strict=True)]

    def results(f, inputs):
        outputs = whole(f(*inputs))
        return outputs, torch.autograd.grad(sum(t.sin().sum() for t in outputs), inputs)

    for _ in range(2):
        torch.compiler.reset()
        assert_same(results(torch.compile(function, fullgraph=True), placed), results(function, plain))


def test_the_example_learns(line, capsys):
    parallel.train(line, ["--steps", "4", "--qtype", "Q8_0"])
    steps = re.findall(r"loss ([\d.]+), 4 collectives", capsys.readouterr().out)
    assert line.get_rank() or (len(steps) == 4 and float(steps[-1]) < float(steps[0]))


@pytest.mark.parametrize(
    "way", ["DDP", "FSDP2", "FSDP2 with the head apart", "FSDP2 with the norm and the head together"]
)
def test_fused_loss(way, line):
    alone, ids = decoder().train(), torch.randint(1, 120, (4, 9))
    bt.patch(model := copy.deepcopy(alone), fused_loss=True)
    if "head" in way:
        fully_shard([model.model.norm, model.lm_head] if "norm" in way else model.lm_head, mesh=line)
    model = DistributedDataParallel(model) if way == "DDP" else fully_shard(model, mesh=line)
    own = ids.chunk(line.size())[line.get_rank()]
    for _ in range(2):
        outputs = model(own, labels=own, use_cache=False)
        assert outputs.logits is None
        outputs.loss.backward()
        alone(ids, labels=ids).loss.backward()
    for mine, other in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(whole(mine.grad), other.grad, rtol=1e-4, atol=1e-5)
