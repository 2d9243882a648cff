"""Packed sequences stay apart in every layer, or the call raises."""

import copy

import pytest
import torch
import transformers

import brotensor_torch as bt
from brotensor_torch.integrations._packing import numbers_from_positions
from tests.support.models import assert_near, assert_same_gradients, decoder, ops_of, patched

SEQUENCES = [list(range(3, 12)), [50], list(range(20, 28))]
REFUSED = "cannot keep packed sequences apart: "


def keeping_its_attention(model):
    bt.patch(ours := copy.deepcopy(model), skip="*.self_attn")
    return ours


def collated(**options):
    return transformers.DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in SEQUENCES])


def separately(model):
    return torch.cat([model(torch.tensor([ids]), use_cache=False).logits for ids in SEQUENCES], 1)


def prepared(theirs, how):
    ours = copy.deepcopy(theirs)
    if how == "by name":
        ours.set_attn_implementation("brotensor")
    else:
        bt.patch(ours.model if how == "inner model" else ours, skip="*.layers.1" if how == "a skipped layer" else ())
    return ours


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("llama", "patched"),
        ("llama", "inner model"),
        ("llama", "by name"),
        ("llama", "a skipped layer"),
        ("gemma2", "patched"),
        ("gemma2", "a skipped layer"),
        ("qwen3_5_text", "patched"),
        ("qwen3_5_text", "a skipped layer"),
        ("mistral", "patched"),
        ("mistral", "by name"),
    ],
)
@pytest.mark.parametrize("marks", [False, True])
def test_the_collators_batch_equals_separate_runs(kind, how, marks):
    theirs = decoder(kind).train()
    ours = prepared(theirs, how)
    mine, other = ours(**collated(return_seq_idx=marks, return_flash_attn_kwargs=marks)).logits, separately(theirs)
    assert_near(mine, other)
    (mine + other).backward(torch.randn_like(other))
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "mistral"])
def test_arguments_by_position_with_a_mask_of_ones(kind):
    theirs, batch = decoder(kind), collated()
    hidden = patched(theirs).model(batch["input_ids"], torch.ones_like(batch["input_ids"]), batch["position_ids"])[0]
    assert_near(theirs.lm_head(hidden), separately(theirs))


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "qwen3_5_text"])
def test_a_packed_row_with_padding(kind):
    theirs, batch = decoder(kind), collated()
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    padded = {name: torch.nn.functional.pad(t, (2, 3)) for name, t in batch.items()}
    assert_near(patched(theirs)(**padded).logits[:, 2:-3], separately(theirs))


@pytest.mark.parametrize(
    ("positions", "real", "numbers"),
    [
        ([0, 1, 0, 0, 1], None, [0, 0, 1, 2, 2]),
        ([7, 8, 2, 3, 2], None, [0, 0, 1, 1, 2]),
        ([0, 1, 9, 9, 10], None, [0, 0, 0, 0, 0]),
        ([1, 1, 0, 1, 2], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0]),
        ([0, 1, 0, 2, 0], [1, 1, 0, 1, 0], [0, 0, 0, 0, 0]),
        ([0, 1, 0, 0, 1], [1, 1, 0, 1, 1], [0, 0, 0, 1, 1]),
    ],
)
def test_where_positions_restart(positions, real, numbers):
    real = real and torch.tensor([real]).bool()
    assert numbers_from_positions(torch.tensor([positions]), real).tolist() == [numbers]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("use_cache", [None, False])
def test_a_gap_means_what_it_does_unpatched(kind, use_cache):
    """That depends on the cache. It holds beside a restart too."""
    theirs, ids, positions = decoder(kind), torch.arange(1, 6)[None], torch.tensor([[0, 1, 7, 8, 9]])
    ours, expected = patched(theirs), theirs(ids, position_ids=positions, use_cache=use_cache).logits
    for copies in (1, 2):
        found = ours(ids.repeat(1, copies), position_ids=positions.repeat(1, copies), use_cache=use_cache).logits
        assert_near(found, expected.repeat(1, copies, 1))


def test_a_mask_of_the_callers_decides():
    """Two continuations share a prefix."""
    theirs, ids, positions = decoder(), torch.arange(1, 6)[None], torch.tensor([[0, 1, 2, 1, 2]])
    mask = torch.ones(1, 1, 5, 5).tril().bool()
    mask[..., 3:, 1:3] = False
    assert_near(*(model(ids, mask, positions).logits for model in (patched(theirs), theirs)))


@pytest.mark.parametrize(
    ("make", "changes", "cause"),
    [
        (lambda: decoder("qwen3_5_text", "brotensor"), {}, "its delta layers are not all on our ops"),
        (lambda: patched(decoder("lfm2", full_attn_idxs=[1])), {}, "its tokens also meet outside attention"),
        (lambda: patched(decoder("bloom")), {}, "its eager attention is not told where they start"),
        (
            lambda: keeping_its_attention(decoder("mistral")),
            {"use_cache": True},
            "its sdpa attention needs use_cache=False",
        ),
        (
            lambda: keeping_its_attention(decoder("mistral")),
            {"attention_mask": (torch.arange(18) < 17)[None]},
            "its sdpa attention needs use_cache=False and no attention_mask",
        ),
        (
            lambda: keeping_its_attention(decoder("mistral")),
            {"position_ids": torch.arange(18)[None], "seq_idx": (torch.arange(18) > 8).int()[None]},
            "its sdpa attention needs position_ids that restart",
        ),
        (lambda: patched(decoder()), {"past_key_values": transformers.DynamicCache()}, "it was given a cache"),
    ],
)
def test_what_cannot_be_kept_apart_is_refused(make, changes, cause):
    with pytest.raises(ValueError, match=REFUSED + cause):
        make()(**collated() | changes)


@pytest.mark.parametrize("kind", ["rwkv", "xlstm"])
def test_a_recurrence_with_no_convolution_is_noticed_and_no_mask_excuses_it(kind):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, num_hidden_layers=2))
    bt.patch(model)
    ids, mask = collated()["input_ids"], torch.ones(1, 1, 18, 18, dtype=torch.bool)
    with pytest.raises(ValueError, match=REFUSED + "its tokens also meet outside attention"):
        model(ids, attention_mask=mask, seq_idx=(torch.arange(18) > 8).int()[None])


def test_a_packed_cache_is_not_continued():
    model = patched(decoder())
    cache = model(**collated(), return_dict=False)[2]
    with pytest.raises(ValueError, match=REFUSED + "the cache holds several in a row"):
        model(torch.ones(1, 1).long(), None, None, cache)


def test_layers_that_leave_our_ops_do_not_leak():
    theirs, batch = decoder(), collated()
    ours = patched(theirs)
    assert_near(torch.func.vjp(lambda x: x * ours(**batch).logits, torch.ones(()))[0], separately(theirs))
    ours.model.layers[0].self_attn = theirs.model.layers[0].self_attn
    assert_near(ours(**batch).logits, separately(theirs))

    delta = patched(decoder("qwen3_5_text"))
    with pytest.raises(ValueError, match=REFUSED + "its delta layers"):
        torch.func.vjp(lambda x: x * delta(**batch).logits, torch.ones(()))


def test_unpatch_takes_the_refusal_away():
    bt.unpatch(model := patched(theirs := decoder("bloom")))
    assert torch.equal(model(**collated()).logits, theirs(**collated()).logits)


@pytest.mark.parametrize(("kind", "most"), [("llama", 1), ("gemma2", 2)])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"attention_mask": (torch.arange(18) < 17)[None]}])
@pytest.mark.parametrize("marks", [{}, {"return_seq_idx": True}, {"return_flash_attn_kwargs": True}])
def test_the_layers_share_their_masks(kind, most, options, marks):
    """There is one for each type of layer."""
    types = {"layer_types": ["sliding_attention", "full_attention"] * 2} if kind == "gemma2" else {}
    model, masks = patched(decoder(kind, num_hidden_layers=4, **types)), []

    def note(t):
        if t.shape[-2:] == (18, 18):
            masks.append(t)
        return t.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        model(**collated(**marks), **options)
    assert len({mask.data_ptr() for mask in masks}) <= most and all(mask.dtype == torch.bool for mask in masks)


def test_the_collators_defaults_need_no_mask():
    model = patched(decoder())
    assert "brotensor::flash_attention_varlen" in ops_of(lambda: model(**collated()))


@pytest.mark.parametrize(
    "kind", ["qwen3_5_text", *(pytest.param(k, marks=pytest.mark.slow) for k in ("gemma2", "mistral"))]
)
def test_one_graph_serves_a_packed_row_and_a_plain_one(kind):
    theirs, batch = decoder(kind).train(), collated()
    ours, whole = patched(theirs), {"input_ids": batch["input_ids"], "position_ids": torch.arange(18)[None]}
    compiled = torch.compile(lambda **inputs: ours(**inputs, use_cache=False).logits, backend="eager", fullgraph=True)
    assert_near(compiled(**whole), theirs(**whole).logits)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(compiled(input_ids=batch["input_ids"], position_ids=batch["position_ids"]), separately(theirs))


def test_a_graph_that_cannot_keep_them_apart_raises():
    theirs, batch = decoder("mistral", num_hidden_layers=1), collated()
    ours = keeping_its_attention(theirs)
    compiled = torch.compile(lambda at: ours(batch["input_ids"], None, at).logits, backend="aot_eager", fullgraph=True)
    assert_near(compiled(torch.arange(18)[None]), theirs(batch["input_ids"]).logits)
    with pytest.raises(RuntimeError, match=REFUSED + "its sdpa attention needs use_cache=False"):
        compiled(batch["position_ids"])
    assert_near(torch.compile(ours, backend="eager")(**batch).logits, separately(theirs))
