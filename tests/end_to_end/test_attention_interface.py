"""`attn_implementation="brotensor"`."""

import copy
import sys
import types

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from brotensor_torch._runtime import imports as _imports
from brotensor_torch.integrations._attention import attention
from tests.support.gradients import assert_same_function, leaves
from tests.support.models import (
    SMALL,
    assert_near,
    assert_same_gradients,
    checkpointed,
    decoder,
    greedy,
    ops_of,
    padded_batch,
    shaken,
)
from tests.support.processes import python

LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 12}
OTHERS = {
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 5},
    "gpt2": {"attn_pdrop": 0.0},
    "phi3": {},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
    "bert": {},
    "openai_privacy_filter": {"sliding_window": 3, "num_local_experts": 4},
    "modernbert": {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}


@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.parametrize("lengths", [(19, 11, 2), (13,)], ids=str)
def test_other_architectures(kind, lengths):
    config = transformers.AutoConfig.for_model(kind, **SMALL | OTHERS[kind])
    theirs, inputs = shaken(transformers.AutoModel.from_config(config)), padded_batch(lengths=lengths)
    (ours := copy.deepcopy(theirs)).set_attn_implementation("brotensor")
    assert "brotensor::flash_attention" in ops_of(lambda: ours(**inputs))
    mine, other = (model(**inputs)[0][inputs["attention_mask"].bool()] for model in (ours, theirs))
    assert_near(mine, other)
    (mine + other).backward(torch.randn_like(other))
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("bloom", "BloomAttention does not go through transformers' attention interface"),
        ("git", "picks its attention from a fixed list"),
        ("pegasus_x", "PegasusXAttention is not told that it is causal"),
        ("minimax_m3_vl_text", "computes something else for an attention that it does not know"),
        ("nllb-moe", "transformers runs it only with eager attention"),
    ],
)
def test_a_model_that_cannot_use_it_is_refused_at_load(kind, cause):
    with (
        pytest.raises(ValueError, match=f'cannot use attn_implementation="brotensor": .*{cause}'),
        torch.device("meta"),
    ):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind), attn_implementation="brotensor")


def test_layers_that_share_keys_stay_causal_when_queries_are_dropped():
    sizes = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 120,
    }
    theirs = decoder("gemma4_text", "eager", layer_types=["sliding_attention", "full_attention"] * 2, **sizes)
    (ours := copy.deepcopy(theirs)).set_attn_implementation("brotensor")
    assert_near(*(model(torch.arange(1, 10)[None], logits_to_keep=3).logits for model in (ours, theirs)))


def test_a_refused_switch_changes_nothing():
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("nllb-moe"))
    with pytest.raises(ValueError, match="only with eager attention"):
        model.set_attn_implementation("brotensor")
    assert model.config._attn_implementation == "eager"


def test_it_is_registered_when_transformers_is_imported_later(tmp_path):
    decoder().save_pretrained(tmp_path)
    code = f"""
import torch, brotensor_torch, transformers
model = transformers.AutoModel.from_pretrained({str(tmp_path)!r}, attn_implementation="brotensor")
ids = torch.tensor([[9, 9, 1, 2, 3]])
print((model(ids, (ids != 9).long())[0][:, 2:] - model(ids[:, 2:])[0]).abs().max().item())
print(type(transformers.modeling_utils.__spec__.loader).__name__)
"""
    error, loader = python(code)
    assert float(error) < 1e-4 and loader == "SourceFileLoader"


def test_an_action_waits_for_its_import_or_runs_at_once(tmp_path, monkeypatch):
    (tmp_path / "some_late_module.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for name in ("some_late_module", "some_late_module", "pytest"):
        _imports.after_import(name, lambda name=name: seen.append(getattr(sys.modules[name], "value", name)))
    assert seen == ["pytest"]
    __import__("some_late_module")
    assert seen == ["pytest", 3, 3]


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (5, 9), (9, 5), (1, 9)])
@pytest.mark.parametrize("mask", [None, "bool", "float"])
@pytest.mark.parametrize("form", ["causal", "not causal", "bias", "wide heads", "weights", "one batch of queries"])
def test_it_means_what_sdpa_means(queries, keys, mask, form):
    """With no mask, causal is top-left."""
    size, module = 584 if form == "wide heads" else 8, types.SimpleNamespace(num_key_value_groups=2, is_causal=True)
    q = torch.randn(1 if form == "one batch of queries" else 2, 4, queries, size)
    k, v = torch.randn(2, 2, 2, keys, size)
    kept = (torch.rand(2, 1, queries, keys) < 0.7) | (torch.arange(keys) == 0)
    mask = {None: None, "bool": kept, "float": torch.randn(kept.shape).masked_fill(~kept, torch.finfo().min)}[mask]
    options = {"not causal": {"is_causal": False}, "bias": {"position_bias": torch.randn(1, 4, queries, keys)}}.get(
        form, {}
    )
    out, weights = attention(module, q, k, v, mask, scaling=0.3, output_attentions=form == "weights", **options)
    assert_near(out, sdpa_attention_forward(module, q, k, v, mask, scaling=0.3, **options)[0])
    assert (weights is not None) == (form == "weights")
    if form == "weights":
        assert_near((weights @ v.repeat_interleave(2, 1)).transpose(1, 2), out)


def test_dropout_is_seeded_and_the_same_when_recomputed():
    model, ids, found = decoder(attn_implementation="brotensor", attention_dropout=0.5), torch.arange(1, 9)[None], []
    for checkpointing in (False, True):
        if checkpointing:
            checkpointed(model)
        torch.manual_seed(1)
        model.train().zero_grad()
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        found.append(model.model.layers[0].self_attn.q_proj.weight.grad)
    assert_near(*found)
    assert (loss - model.eval()(ids, labels=ids).loss).abs() > 1e-2


GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "vocab_size_per_layer_input": 120,
}
TODAYS = {
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 6},
    "gemma4_text": GEMMA4 | {"global_head_dim": 512},
    "deepseek_v3": OTHERS["deepseek_v3"],
}


@pytest.mark.parametrize("kind", TODAYS)
def test_sinks_wide_heads_and_latent_attention_equal_eager(kind):
    theirs, inputs = decoder(kind, "eager", **TODAYS[kind]), padded_batch(lengths=(19, 11, 2))
    (ours := copy.deepcopy(theirs)).set_attn_implementation("brotensor")
    with torch.no_grad(), torch.profiler.profile() as profile:
        ours(**inputs)
    assert sum(event.name == "brotensor::flash_attention" for event in profile.events()) == 2  # one for each layer
    mine, other = (model(**inputs).logits[inputs["attention_mask"].bool()] for model in (ours, theirs))
    assert_near(mine, other, 1e-4)
    (mine + other).backward(torch.randn_like(other))
    assert_same_gradients(ours, theirs, 1e-3)
    for cache in (None, "static"):
        (tokens, logits), expected = (greedy(model, inputs, 8, cache_implementation=cache) for model in (ours, theirs))
        assert torch.equal(tokens, expected[0])
        assert_near(logits, expected[1], 1e-4)


@pytest.mark.parametrize("shape", [(4,), (2, 4, 6, 1)], ids=["of each head", "of each query"])
@pytest.mark.parametrize("form", ["dense", "packed", "weights"])
def test_sinks_join_the_softmax(shape, form):
    inputs = q, k, v, sinks = leaves(*[(2, 4, 6, 8)] * 3, shape)
    offsets = torch.tensor([0, 6, 12])
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 6, "max_length_k": 6}
    options = {"dense": {}, "packed": packing, "weights": {"output_attentions": True}}[form]
    scores = (q @ k.mT).masked_fill(torch.ones(6, 6).triu(1).bool(), -torch.inf)
    column = (sinks[:, None, None] if sinks.dim() == 1 else sinks).expand(2, 4, 6, 1)
    expected = torch.cat([scores, column], 3).softmax(3)[..., :-1] @ v
    found = attention(None, q, k, v, None, scaling=1.0, sinks=sinks, **options)[0]
    assert_same_function(found, expected.transpose(1, 2), inputs)
