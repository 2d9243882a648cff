"""Patched language models beside their unpatched selves."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers

import brotensor_torch as bt
from brotensor_torch.integrations import _private
from tests.support.backends import EMULATED
from tests.support.models import (
    DECODERS,
    assert_near,
    assert_same_gradients,
    checkpointed,
    decoder,
    graph_breaks,
    greedy,
    ops_of,
    padded_batch,
    patched,
    pretrained,
)

each_decoder = pytest.mark.parametrize("kind", DECODERS)


def labels_of(inputs):
    """Neither padding nor what is predicted from it counts."""
    kept = inputs["attention_mask"].bool()
    return inputs["input_ids"].masked_fill(~(kept & kept.roll(1, 1)), -100)


@each_decoder
def test_the_work_is_done_by_our_ops(kind):
    ours, inputs = decoder(kind), padded_batch()
    report = bt.patch(ours)
    assert {
        type(ours.get_submodule(name)).__name__[-9:]
        for name in report.left
        if "<" not in name and "dropout" not in name
    } == {"Embedding"}
    ran = ops_of(torch.no_grad()(lambda: ours(**inputs, labels=labels_of(inputs), use_cache=False)))
    wanted = {"linear", "rms_norm", "rope_apply", "flash_attention", "softmax_xent"}
    wanted |= {"geglu" if "gemma" in kind else "swiglu"}
    wanted |= {"causal_conv1d", "gated_delta_rule", "gated_rms_norm"} if kind == "qwen3_5_text" else set()
    assert {name.removeprefix("brotensor::") for name in ran if name.startswith("brotensor::")} == wanted
    assert not ran & {"aten::linear", "aten::softmax", "aten::rsqrt", "aten::scaled_dot_product_attention"}


@each_decoder
@pytest.mark.parametrize("side", ["left", "right", "none"])
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
def test_logits_and_gradients(kind, side, checkpointing):
    theirs = decoder(kind).train()
    ours, inputs = patched(theirs), padded_batch(side, (19, 19) if side == "none" else (19, 11, 1))
    if checkpointing:
        checkpointed(ours, {"use_reentrant": checkpointing == "reentrant"})
    mine, other = (model(**inputs, labels=labels_of(inputs), use_cache=False) for model in (ours, theirs))
    kept = inputs["attention_mask"].bool()
    assert_near(mine.logits[kept], other.logits[kept])
    assert_near(mine.loss, other.loss)
    (mine.loss + other.loss).backward()
    assert_same_gradients(ours, theirs)


def test_scores_are_capped_even_where_the_configuration_says_sdpa():
    """Older releases of transformers choose it for Gemma 2, and then ignore the cap."""
    theirs, inputs = decoder("gemma2", "eager"), padded_batch(lengths=(19, 19))
    _private.set_attention_name((ours := copy.deepcopy(theirs)).config, "sdpa")
    bt.patch(ours)
    assert_near(ours(**inputs).logits, theirs(**inputs).logits)


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_5_text"])
def test_on_the_gpu_kernels(kind):
    theirs, inputs = decoder(kind), padded_batch()
    with EMULATED.active():
        ours = patched(theirs)
        sum(model(**inputs, labels=labels_of(inputs), use_cache=False).loss for model in (ours, theirs)).backward()
        assert torch.equal(*(greedy(model, inputs, 3, cache_implementation="static")[0] for model in (ours, theirs)))
    assert_same_gradients(ours, theirs)


@each_decoder
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(19, 11, 1), (3,), (9, 9), (1,)], ids=str)
def test_greedy_text(kind, cache, lengths):
    theirs, inputs = decoder(kind), padded_batch(lengths=lengths)
    mine, other = (greedy(model, inputs, cache_implementation=cache) for model in (patched(theirs), theirs))
    assert torch.equal(mine[0], other[0])
    assert_near(mine[1], other[1])


@each_decoder
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}], ids=str
)
def test_other_ways_to_generate(kind, options):
    theirs, inputs = decoder(kind), {"input_ids": torch.arange(1, 6).repeat(1, 3)}
    try:
        expected = greedy(theirs, inputs, **options)[0]
    except ValueError as refusal:  # older releases cannot take back what a recurrent layer has seen
        assert kind == "qwen3_5_text" and "assisted generation" in str(refusal)
        with pytest.raises(ValueError, match="assisted generation"):
            greedy(patched(theirs), inputs, **options)
    else:
        assert torch.equal(greedy(patched(theirs), inputs, **options)[0], expected)


@each_decoder
@pytest.mark.parametrize("static", [False, True])
def test_pieces_through_a_cache_equal_the_whole(kind, static):
    """Gradients are on, as they are for whoever forgets no_grad."""
    theirs, ids = decoder(kind), torch.randint(1, 100, (2, 17))
    ours = patched(theirs)
    cache = transformers.StaticCache(ours.config, 30) if static else transformers.DynamicCache(config=ours.config)
    pieces = [ours(piece, None, None, cache).logits for piece in ids.split([4, 1, 9, 1, 2], 1)]
    assert_near(torch.cat(pieces, 1), theirs(ids).logits)


def packing(lengths, *ways):
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    forms = {
        "positions": {},
        "numbers": {"seq_idx": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].int()},
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "longest": {"max_length_q": max(lengths), "max_length_k": max(lengths)},
    }
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    return {"position_ids": positions} | {name: value for way in ways for name, value in forms[way].items()}


@each_decoder
@pytest.mark.parametrize(
    ("ways", "use_cache"),
    [
        (["positions"], False),
        (["numbers"], True),
        (["offsets"], True),
        (["offsets", "longest"], True),
        (["numbers", "offsets", "longest"], False),
    ],
    ids=str,
)
def test_packed_input_equals_separate_runs(kind, ways, use_cache):
    theirs, lengths = decoder(kind), [9, 1, 2, 13]
    ours, ids, upstream = patched(theirs), torch.randint(1, 100, (1, 25)), torch.randn(1, 25, 120)
    mine = ours(ids, use_cache=use_cache, **packing(lengths, *ways)).logits
    other = torch.cat([theirs(piece, use_cache=False).logits for piece in ids.split(lengths, 1)], 1)
    assert_near(mine, other)
    (mine + other).backward(upstream)
    assert_same_gradients(ours, theirs)


def test_several_packed_rows_of_a_delta_model():
    theirs, rows = decoder("qwen3_5_text"), [[3, 7], [1, 5, 4]]
    ids, positions = torch.randint(1, 100, (2, 10)), torch.cat([packing(row)["position_ids"] for row in rows])
    other = [theirs(piece[None]).logits[0] for i, row in enumerate(rows) for piece in ids[i].split(row)]
    assert_near(patched(theirs)(ids, position_ids=positions).logits.flatten(0, 1), torch.cat(other))


def test_sequence_numbers_of_another_length_are_refused():
    with pytest.raises(ValueError, match=r"seq_idx must have shape \[1, 5\], got \[1, 4\]"):
        patched(decoder("qwen3_5_text"))(torch.ones(1, 5).long(), seq_idx=torch.zeros(1, 4).int())


@each_decoder
@pytest.mark.parametrize("mode", ["bfloat16", "float16", "autocast"])
def test_half_precision_is_no_further_from_the_truth(kind, mode):
    exact, inputs = decoder(kind).bfloat16().float(), padded_batch(lengths=(19, 11, 1) * 24)
    theirs = copy.deepcopy(exact).to(torch.float32 if mode == "autocast" else getattr(torch, mode))
    kept, truth = inputs["attention_mask"].bool(), exact(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        ours = patched(theirs)
        mine, other = (model(**inputs, labels=labels_of(inputs)) for model in (ours, theirs))
        assert greedy(ours, padded_batch(), 3)[1].isfinite().all()
    assert (mine.logits.dtype, mine.loss.dtype) == (other.logits.dtype, other.loss.dtype)
    assert (mine.logits - truth)[kept].norm() <= 1.1 * (other.logits - truth)[kept].norm()
    mine.loss.backward()
    assert all(p.grad.dtype == p.dtype and p.grad.isfinite().all() for p in ours.parameters())


@each_decoder
def test_no_graph_break_is_added(kind):
    theirs, inputs = decoder(kind).train(), padded_batch()
    ours = patched(theirs)
    breaks, mine = graph_breaks(ours, **inputs, labels=labels_of(inputs), use_cache=False)
    other = theirs(**inputs, labels=labels_of(inputs), use_cache=False)
    assert breaks == 0
    assert_near(mine.loss, other.loss)
    (mine.loss + other.loss).backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_decoding_compiles_as_one_graph(kind):
    theirs, inputs = decoder(kind), padded_batch()
    ours = patched(theirs)
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    assert torch.equal(greedy(ours, inputs, 4, cache_implementation="static")[0], greedy(theirs, inputs, 4)[0])


def test_a_model_that_was_compiled_before_it_was_patched_compiles_again():
    theirs, ids, seen = decoder(num_hidden_layers=1), torch.ones(1, 4).long(), []

    def backend(graph, inputs):
        seen.append("brotensor.rms_norm" in graph.code)
        return graph

    compiled = torch.compile(theirs, backend=backend, fullgraph=True)
    compiled(ids)
    bt.patch(theirs)
    compiled(ids)
    assert seen == [False, True]


def test_a_patched_model_exports_with_dynamic_shapes():
    theirs, inputs = decoder("qwen3"), padded_batch(lengths=(7, 23))
    shapes = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in inputs} | {"use_cache": None}
    program = torch.export.export(patched(theirs), (), padded_batch() | {"use_cache": False}, dynamic_shapes=shapes)
    assert all(f"brotensor.{op}" in program.graph_module.code for op in ("linear", "rms_norm", "flash_attention"))
    kept = inputs["attention_mask"].bool()
    assert_near(program.module()(**inputs, use_cache=False).logits[kept], theirs(**inputs).logits[kept])


@pytest.mark.parametrize(
    "options", [{"num_items_in_batch": 7}, {"num_items_in_batch": torch.tensor(3)}, {"ignore_index": 5}]
)
@pytest.mark.parametrize("shifted", [False, True])
def test_the_loss_takes_the_trainers_arguments(options, shifted):
    theirs, ids = decoder(), torch.arange(1, 13).view(2, 6)
    options = options | ({"shift_labels": ids.flip(1).contiguous()} if shifted else {})
    assert_near(patched(theirs)(ids, labels=ids, **options).loss, theirs(ids, labels=ids, **options).loss)


def test_smollm2(smollm2):
    theirs = pretrained(transformers.AutoModelForCausalLM, smollm2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, padding_side="left")
    inputs = tokenizer(["The capital of France is", "Write a short poem about the sea and the sky:"], padding=True)
    ours, inputs = patched(theirs), inputs.convert_to_tensors("pt")
    other = greedy(theirs, inputs, 16)
    for cache in ("dynamic", "static"):
        mine = greedy(ours, inputs, 16, cache_implementation=cache)
        assert torch.equal(mine[0], other[0]) and "Paris" in tokenizer.decode(mine[0][0])
        assert_near(mine[1], other[1], 1e-4)
    checkpointed(ours.train())
    # torch's float32 cross-entropy over these 49152 classes puts some gradients out by 0.3%, so the peer's is float64.
    labels, logits = labels_of(inputs), theirs(**inputs).logits[:, :-1].double()
    (ours(**inputs, labels=labels).loss + F.cross_entropy(logits.mT, labels[:, 1:])).backward()
    assert_same_gradients(ours, theirs, 3e-4)  # after 30 layers, each is about 5e-5 from float64's
