"""What each rule keeps split without a collective, and what it must not."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

import brotensor_torch as bt
from tests.support.sharding import S0, S1, S2, S3, P, R, assert_same, collectives, run, spread, whole


def real(*shape):
    return torch.randn(shape, dtype=torch.float64)


def keep(*shape):
    return torch.rand(shape) > 0.3


def case(name, function, results, gradients, **arguments):
    """An argument is (tensor, placement) for a DTensor. `gradients` has the placement of each that is wanted."""
    return pytest.param(function, arguments, results, gradients, id=name)


def cases():
    """Sizes are odd wherever shards may be uneven."""
    torch.manual_seed(0)
    x, gain, weight, bias = real(3, 5, 7), real(7), real(9, 7), real(9)
    for where in (S0, S1):
        rows, affine = (x, where), {"x": where, "weight": P}
        yield case(f"rms_norm {where}", bt.rms_norm, [where], affine, x=rows, weight=(gain, R))
        yield case(
            f"layer_norm {where}",
            bt.layer_norm,
            [where],
            affine | {"bias": P},
            x=rows,
            weight=(gain, R),
            bias=(-gain, R),
        )
        yield case(
            f"add_rms_norm {where}",
            bt.add_rms_norm,
            [where] * 2,
            affine | {"residual": where},
            x=rows,
            residual=(x.cos(), where),
            weight=(gain, R),
        )
        yield case(f"l2_norm {where}", bt.l2_norm, [where], {"x": where}, x=rows)
        yield case(
            f"linear {where}",
            bt.linear,
            [where],
            affine | {"bias": P},
            x=rows,
            weight=(weight, R),
            bias=(bias, R),
            activation="gelu",
        )
        yield case(f"swiglu of one {where}", bt.swiglu, [where], {"x": where}, x=(real(3, 5, 8), where))
    yield case("a rank with no rows", bt.rms_norm, [S0], {"x": S0, "weight": P}, x=(x[:1], S0), weight=(gain, R))
    for unit in (bt.swiglu, bt.geglu, bt.geglu_exact):
        yield case(unit.__name__, unit, [S2], {"x": S2, "other": S2}, x=(x, S2), other=(x.cos(), S2))
    yield case("a sum of partial sums", bt.add, [P], {"self": R, "other": R}, self=(x, P), other=(gain, P))

    columns, rows = {"x": P, "weight": S0, "bias": S0}, {"x": S2, "weight": S1, "bias": R}
    yield case("columns", bt.linear, [S2], columns, x=(x, R), weight=(weight, S0), bias=(bias, S0), activation="silu")
    yield case("rows", bt.linear, [P], rows, x=(x, S2), weight=(weight, S1), bias=(bias, R))
    down, up = real(2, 7), real(9, 2)
    yield case(
        "LoRA columns",
        bt.lora_linear,
        [S2],
        {"x": P, "down": P, "up": S0},
        x=(x, R),
        weight=(weight, S0),
        bias=(bias, S0),
        down=(down, R),
        up=(up, S0),
    )
    yield case(
        "LoRA rows",
        bt.lora_linear,
        [P],
        {"x": S2, "down": S1},
        x=(x, S2),
        weight=(weight, S1),
        bias=(bias, R),
        down=(down, S1),
        up=(up, R),
    )

    x, weight, bias, indices = (
        torch.randn(3, 1024),
        torch.randn(11, 1024) / 32,
        torch.randn(11),
        torch.randint(11, (3, 5)),
    )
    columns, rows, (codes, scales) = {"x": P, "bias": S0}, {"x": S1, "bias": R}, bt.quantize_int8(weight)
    yield case(
        "int8 columns",
        bt.linear_int8w,
        [S1],
        columns,
        x=(x, R),
        weight=(codes, S0),
        scales=(scales, S0),
        bias=(bias, S0),
    )
    yield case(
        "int8 rows", bt.linear_int8w, [P], rows, x=(x, S1), weight=(codes, S1), scales=(scales, R), bias=(bias, R)
    )
    for qtype in ("Q4_0", "Q6_K"):
        blocks = bt.gguf_quantize(weight, qtype)
        yield case(
            f"{qtype} columns",
            bt.gguf_linear,
            [S1],
            columns,
            x=(x, R),
            blocks=(blocks, S0),
            qtype=qtype,
            bias=(bias, S0),
        )
        yield case(
            f"{qtype} rows", bt.gguf_linear, [P], rows, x=(x, S1), blocks=(blocks, S1), qtype=qtype, bias=(bias, R)
        )
        for where, result in ((S0, P), (S1, S2)):
            yield case(
                f"{qtype} table {where}",
                bt.gguf_embedding,
                [result],
                {},
                blocks=(blocks, where),
                qtype=qtype,
                indices=(indices, R),
            )
    yield case("table", bt.embedding_lookup, [P], {"table": S0}, table=(weight, S0), indices=(indices, R))

    q, k, v = real(3, 7, 8, 6), real(3, 9, 4, 6), real(3, 9, 4, 5)
    for where in (S0, S1, S2):
        turned = [where], {"x": where}
        yield case(f"rope {where}", bt.rope, *turned, x=(q, where), offset=torch.tensor([4, -2, 9]))
        yield case(f"rope from 0 {where}", bt.rope, *turned, x=(q, where))
        yield case(f"rope_apply {where}", bt.rope_apply, *turned, x=(q, where), cos=real(7, 2), sin=real(7, 2))
        yield case(
            f"rope_apply, broadcast {where}",
            bt.rope_apply,
            *turned,
            x=(q, where),
            cos=(real(1, 7, 3), R),
            sin=(real(1, 7, 3), R),
        )
    for where, bias_gradient in ((S0, P), (S2, S0)):
        heads, gradients = {"q": (q, where), "k": (k, where), "v": (v, where)}, dict.fromkeys("qkv", where)
        options = {"mask": keep(3, 1, 1, 9), "alibi_slopes": torch.rand(8), "window_left": 3}
        yield case(
            f"attention {where}",
            bt.flash_attention,
            [where],
            gradients | {"bias": bias_gradient},
            **heads,
            bias=(real(8, 7, 9), bias_gradient if where == S2 else R),
            **options,
        )
        yield case(
            f"decode {where}",
            bt.flash_attention_decode,
            [where],
            {},
            q=(q, where),
            k_cache=(k, where),
            v_cache=(v, where),
            lengths=torch.tensor([7, 9, 8]),
            key_mask=keep(3, 9),
        )
    yield case(
        "dropout",
        bt.flash_attention,
        [S0],
        dict.fromkeys("qkv", S0),
        q=(q, S0),
        k=(k, S0),
        v=(v, S0),
        dropout_p=0.4,
        rng=torch.tensor([5, 77]),
    )
    shared = {"k": P, "v": P}
    yield case(
        "one key head", bt.flash_attention, [S2], shared | {"q": S2}, q=(q, S2), k=(k[:, :, :1], R), v=(v[:, :, :1], R)
    )
    yield case("whole keys", bt.flash_attention, [S2], {"q": S2}, q=(q, S2), k=(k[:, :, :2], R), v=(v[:, :, :2], R))
    for name, options in {
        "all keys": {},
        "causal": {"causal": True, "window_left": 4, "alibi_slopes": torch.rand(8)},
    }.items():
        yield case(
            f"queries, {name}",
            bt.flash_attention,
            [S1],
            shared | {"q": S1, "bias": P},
            q=(q, S1),
            k=(k, R),
            v=(v, R),
            mask=keep(7, 9),
            bias=(real(9), R),
            **options,
        )
    ends = torch.tensor([0, 4, 21]), torch.tensor([0, 20, 27])
    yield case(
        "packed sequences",
        bt.flash_attention_varlen,
        [S1],
        dict.fromkeys("qkv", S1),
        **{n: (t.flatten(0, 1), S1) for n, t in zip("qkv", (q, k, v), strict=True)},
        cu_seqlens_q=ends[0],
        cu_seqlens_k=ends[1],
        max_seqlen_q=17,
        max_seqlen_k=20,
        causal=True,
    )
    projections = {
        "wq": (real(16, 7), S0),
        "wk": (real(8, 7), S0),
        "wv": (real(12, 7), S0),
        "wo": (real(5, 24), S1),
        "bo": (real(5), R),
    }
    gradients = {"x": P} | {name: where for name, (_, where) in projections.items()}
    for layer in (bt.mha, bt.flash_attention_qkvo):
        yield case(
            layer.__name__,
            layer,
            [P],
            gradients,
            x=(real(3, 5, 7), R),
            **projections,
            num_heads=8,
            **{"context": None} if layer is not bt.mha else {},
        )


def both(arguments, mesh):
    plain = {name: a[0].clone() if isinstance(a, tuple) else a for name, a in arguments.items()}
    return plain, {name: spread(a[0], mesh, *a[1:]) if isinstance(a, tuple) else a for name, a in arguments.items()}


@pytest.mark.parametrize(("function", "arguments", "results", "gradients"), list(cases()))
def test_it_needs_no_collective_either_way(function, arguments, results, gradients, line):
    plain, placed = both(arguments, line)
    with torch.inference_mode():
        inferred = function(**placed)
    with collectives() as found:
        actual = run(function, placed, gradients)
    assert not found
    assert [t.placements for t in (*actual[0], *actual[1])] == [(p,) for p in (*results, *gradients.values())]
    expected = run(function, plain, gradients)
    assert_same((actual, inferred), (expected, expected[0]))


def unsplittable():
    torch.manual_seed(0)
    x, q, k = real(3, 5, 8), real(2, 8, 12, 4), real(2, 8, 3, 4)
    yield case("a norm's width", bt.rms_norm, [R], ["x", "weight"], x=(x, S2), weight=(real(8), S0))
    yield case("a norm of a partial sum", bt.layer_norm, [R], ["x"], x=(x, P))
    yield case("the halves of a gated unit", bt.swiglu, [R], ["x"], x=(x, S2))
    yield case(
        "a sum before an activation",
        bt.linear,
        [R],
        ["x", "weight"],
        x=(x, S2),
        weight=(real(6, 8), S1),
        activation="relu",
    )
    yield case(
        "a partial sum before an activation", bt.linear, [R], ["x"], x=(x, P), weight=(real(6, 8), R), activation="relu"
    )
    yield case("a number beside a partial sum", bt.add, [R], ["self"], self=(x, P), other=1.5)
    yield case("half a group of heads", bt.flash_attention, [R], "qkv", q=(q, S2), k=(k, S2), v=(k, S2))
    yield case("keys", bt.flash_attention, [R], "qkv", q=(q, R), k=(k, S1), v=(k, S1), window_right=2)
    yield case("a head's features", bt.rope, [R], ["x"], x=(q, S3))
    blocks = bt.gguf_quantize(torch.randn(4, 256), "Q4_K")
    yield case(
        "half a block", bt.gguf_linear, [R], ["x"], x=(torch.randn(3, 256) / 16, S1), blocks=(blocks, S1), qtype="Q4_K"
    )
    yield case("half a block of a table", bt.gguf_dequantize, [R], [], blocks=(blocks, S1), qtype="Q4_K")


@pytest.mark.parametrize(("function", "arguments", "results", "gradients"), list(unsplittable()))
def test_it_is_made_whole_first(function, arguments, results, gradients, line):
    plain, placed = both(arguments, line)
    actual = run(function, placed, gradients)
    assert [t.placements for t in actual[0]] == [(p,) for p in results]
    assert [t.placements for t in actual[1]] == [(R if arguments[n][1] == P else arguments[n][1],) for n in gradients]
    assert_same(actual, run(function, plain, gradients))


@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("places", [(S0, S2), (S2, S2), (S1, S2), (S1, S1), (R, S2)], ids=str)
def test_attention_on_two_mesh_dimensions(places, key_heads, grid):
    for_keys = [p if p == S0 or (p == S2 and key_heads == 4) else R for p in places]
    keys = {name: (real(3, 9, key_heads, 4), *for_keys) for name in "kv"}
    plain, placed = both({"q": (real(3, 7, 8, 4), *places), **keys, "mask": keep(3, 8, 7, 9), "causal": True}, grid)
    with collectives() as found:
        result = bt.flash_attention(**placed)
    assert not found and result.placements == places
    assert_same(run(bt.flash_attention, placed, "qkv"), run(bt.flash_attention, plain, "qkv"))


@pytest.mark.parametrize("inputs", [(S0, S1), (S1, S1)], ids=str)
def test_a_bias_counts_once_and_unrounded_on_two_mesh_dimensions(inputs, grid):
    bias = torch.tensor([1 / 3, -torch.inf, 2**-133], dtype=torch.bfloat16)
    x, weight = torch.zeros(5, 8, dtype=torch.bfloat16), torch.ones(3, 8, dtype=torch.bfloat16)
    operands = spread(x, grid, *inputs), spread(weight, grid, *(R if p == S0 else p for p in inputs))
    assert torch.equal(bt.linear(*operands, spread(bias, grid, R, R)).full_tensor(), bt.linear(x, weight, bias))


@pytest.mark.parametrize("places", [(S1, R, R), (R, S0, S0), (S2, S1, R), (P, R, R)], ids=str)
def test_second_derivatives(places, line):
    def penalty(x, weight, bias):
        y = bt.rms_norm(bt.linear(x, weight, bias))
        return [g * 1 for g in torch.autograd.grad(y, (x, weight, bias), y.cos(), create_graph=True)]

    names = ("x", "weight", "bias")
    plain, placed = both(
        dict(zip(names, zip((real(2, 5, 7), real(9, 7), real(9)), places, strict=True), strict=True)), line
    )
    assert_same(run(penalty, placed, names), run(penalty, plain, names))


def test_placements_that_only_look_like_shards_and_sums(line):
    x, table, indices = real(2, 8, 3), real(8, 3), torch.tensor([0, 7, 3])

    def calls(x, table, indices):
        norm, rows = torch.linalg.vector_norm(x, dim=1), torch.nn.functional.embedding(indices, table)
        return bt.scale(norm, -2.0), bt.scale(rows, 2.0), bt.scale(x.amax(1), -1.0), bt.scale(x.mean(1), 3.0)

    assert_same(calls(spread(x, line, S1), spread(table, line, S0), spread(indices, line, R)), calls(x, table, indices))
    if torch.__version__ >= "2.13":  # which flattens a sharded inner dimension to a strided shard
        plain, placed = both({"x": (x, S1), "other": (real(16, 3), S0)}, line)
        assert_same(*(run(lambda x, other: bt.swiglu(x.flatten(0, 1), other), a, a) for a in (placed, plain)))


def dropped(mesh, where, **options):
    """Which of the equal weights survive, for each token and head."""
    q, v = torch.zeros(3, 5, 4, 64), torch.eye(64).view(1, 64, 1, 64).expand(3, 64, 4, 64)
    operands = (spread(t, mesh, where).requires_grad_() for t in (q, torch.zeros_like(v), v))
    return bt.flash_attention(*operands, dropout_p=0.5, **options)


def test_split_heads_draw_different_parts_of_the_dropout_stream(line):
    split, alone = (dropped(line, p, rng=torch.tensor([3, 9])).full_tensor().flatten(0, 2).tolist() for p in (S2, R))
    assert sorted(split) == sorted(alone) and len(set(map(tuple, split))) == len(split)


def test_ranks_that_repeat_a_call_drop_the_same_weights_whatever_their_seeds(line):
    torch.manual_seed(line.get_rank())
    copies = DTensor.from_local(dropped(line, R).to_local()[None], line, [S0]).full_tensor()
    assert all(torch.equal(copy, copies[0]) for copy in copies)


@pytest.mark.parametrize("where", [S0, S2], ids=str)
def test_caches_are_written_where_they_lie(where, line):
    new, start, expected = torch.randn(3, 2, 4, 8), torch.tensor([0, 3, 1]), torch.zeros(2, 3, 6, 4, 8)
    caches = [spread(cache, line, where) for cache in expected]
    with collectives() as found:
        bt.kv_cache_append(spread(new, line, where), spread(-new, line, R), *caches, start)
    bt.kv_cache_append(new, -new, *expected, start)
    assert not found and torch.equal(torch.stack(whole(caches)), expected) and caches[0]._version == 1


def test_a_write_to_what_the_backward_needs_raises(line):
    x = spread(real(4, 6), line, S0).requires_grad_()
    for function, written, is_saved in (
        (bt.silu, 0, True),
        (bt.silu, 1, False),
        (bt.tanh, 0, False),
        (bt.tanh, 1, True),
    ):
        pair = (source := x * 1), function(source)
        loss = pair[1].sum()
        pair[written].mul_(2)
        del source, pair
        if is_saved:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        else:
            assert_same(torch.autograd.grad(loss, x), torch.autograd.grad(function(y := whole(x)).sum(), y))


def test_refusals(line, grid):
    x, gain, caches = spread(real(4, 6), line, S0), real(6), [spread(real(1, 8, 2, 4), line, S1) for _ in "kv"]
    new, table = spread(real(1, 1, 2, 4), line, R), spread(real(8, 3), line, S0)
    refusals = {
        r"rms_norm: weight must be a DTensor like .* shape \[6\]": lambda: bt.rms_norm(x, gain),
        r"rms_norm: weight must have shape \[6\], got \[5\]": lambda: bt.rms_norm(x, spread(gain[:5], line, S0)),
        r"rms_norm: weight must be on DeviceMesh": lambda: bt.rms_norm(x, spread(gain, grid, R, R)),
        r"mul: other requires a gradient, so it must be a DTensor": lambda: bt.mul(x, real().requires_grad_()),
        r"kv_cache_append: k_cache and v_cache cannot be written with the placements \[Shard\(dim=1\)\]": lambda: (
            bt.kv_cache_append(new, new, *caches, 0)
        ),
        r"embedding_lookup: indices .*8": lambda: bt.embedding_lookup(table, spread(torch.tensor([1, 8]), line, R)),
        r"embedding_lookup: indices .*-1": lambda: bt.embedding_lookup(table, spread(torch.tensor([7, -1]), line, R)),
    }
    for message, call in refusals.items():
        with collectives() as found, pytest.raises(RuntimeError, match="^brotensor::" + message):
            call()
        assert not found
    with implicit_replication():
        assert_same(bt.rms_norm(x, gain), bt.rms_norm(x.full_tensor(), gain))


def test_a_rank_outside_the_mesh_is_refused(line):
    x = DTensor.from_local(torch.tensor([-1.0, 2]), DeviceMesh("cpu", [0]))
    if line.get_rank() == 0:
        assert bt.relu(x).to_local().tolist() == [0, 2]
    else:
        with pytest.raises(
            RuntimeError, match=f"brotensor::relu: x must be on a mesh that holds rank {line.get_rank()}"
        ):
            bt.relu(x)
