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
from tests.support.models import (
    SMALL,
    assert_near,
    assert_same_gradients,
    checkpointed,
    decoder,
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
        ("gpt_oss", "GptOssAttention has attention sinks"),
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
    model = decoder("gpt_oss", num_local_experts=4)
    with pytest.raises(ValueError, match="has attention sinks"):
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
    size, module = 264 if form == "wide heads" else 8, types.SimpleNamespace(num_key_value_groups=2, is_causal=True)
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


@pytest.mark.parametrize("name", ["s_aux", "sinks"])
def test_attention_sinks_are_refused(name):
    with pytest.raises(NotImplementedError, match=f"{name} must be None"):
        attention(None, *torch.ones(3, 1, 1, 2, 4), None, **{name: torch.ones(1)})
