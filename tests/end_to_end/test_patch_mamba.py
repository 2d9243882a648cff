"""Mamba, Mamba 2, their hybrids and the delta rule's, patched beside eager."""

import pytest

from tests.support.models import (
    assert_near,
    assert_same_gradients,
    decoder,
    graph_breaks,
    greedy,
    ops_of,
    padded_batch,
    patched,
)

MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "moe_intermediate_size": 32} | EXPERTS
MODELS = {
    "mamba": ("selective_scan", {"state_size": 8}),
    "falcon_mamba": ("selective_scan", {"state_size": 8}),
    "jamba": ("selective_scan", EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 8}),
    "mamba2": ("ssd_scan", {"num_heads": 8, "state_size": 8, "n_groups": 2, "chunk_size": 8}),
    "bamba": ("ssd_scan", MAMBA_2 | {"attn_layer_indices": [1]}),
    "falcon_h1": ("ssd_scan", MAMBA_2 | {"mamba_d_ssm": 128, "mamba_rms_norm": True}),
    "granitemoehybrid": ("ssd_scan", MAMBA_2 | {"layer_types": ["mamba", "attention"], "num_local_experts": 4}),
    "nemotron_h": (
        "ssd_scan",
        {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8}
        | {"layers_block_type": ["mamba", "attention", "moe", "mlp"], "num_hidden_layers": 4, "n_routed_experts": 4}
        | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
    ),
    "qwen3_5_moe_text": (
        "gated_delta_rule",
        DELTA
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
        | {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 32},
    ),
    "kimi_linear": (
        "gated_delta_rule",
        DELTA
        | {"linear_head_dim": 16, "linear_num_heads": 4, "num_key_value_heads": 4, "head_dim": 8, "kv_lora_rank": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", MODELS)
def test_logits_gradients_and_generation(kind):
    op, options = MODELS[kind]
    theirs, inputs = decoder(kind, "eager", **options), padded_batch(lengths=(37, 11, 5))
    ours, real = patched(theirs), inputs["attention_mask"].bool()
    assert {f"brotensor::{op}", "brotensor::causal_conv1d"} <= ops_of(lambda: ours(**inputs))
    logits = [model.train()(**inputs, use_cache=False).logits[real] for model in (ours, theirs)]
    assert_near(*logits, 1e-4)
    for each in logits:
        each.sin().sum().backward()
    assert_same_gradients(ours, theirs, 1e-3)
    assert_near(greedy(ours.eval(), inputs, 5)[1], greedy(theirs.eval(), inputs, 5)[1], 1e-4)
    assert op == "gated_delta_rule" or f"brotensor::{op}_step" in ops_of(lambda: greedy(ours, inputs, 2))


@pytest.mark.parametrize("kind", ["mamba", "mamba2"])
def test_it_compiles_to_one_graph(kind):
    theirs, ids = decoder(kind, **MODELS[kind][1]), padded_batch(lengths=[9])["input_ids"]
    breaks, found = graph_breaks(patched(theirs), ids, use_cache=False)
    assert breaks == 0
    assert_near(found.logits, theirs(ids).logits, 1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", MODELS)
def test_a_float64_model_generates(kind):
    theirs, inputs = decoder(kind, "eager", **MODELS[kind][1]).double(), padded_batch(lengths=(9, 9))
    if "experts" in str(theirs):
        theirs.set_experts_implementation("eager")  # the default has no float64
    assert_near(greedy(patched(theirs), inputs, 3)[1], greedy(theirs, inputs, 3)[1], 1e-4)
