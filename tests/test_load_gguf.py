"""`load_gguf`, against transformers with the same weights expanded."""

import itertools

import gguf
import pytest
import torch
import transformers
from gguf_files import Type, finish, write_model
from models import assert_near, decoder, graph_breaks, ops_of, padded_batch
from processes import python
from test_generate_gguf import packed  # noqa: F401
from test_patch_decoders import greedy

import brotensor_torch as bt
from brotensor_torch._formats import BLOCK_FORMATS
from brotensor_torch.integrations import _gguf

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.08}
WIDE |= {"max_position_embeddings": 32768}
FULL = {"use_sliding_window": False, "layer_types": None}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8192}
FILES = {
    "llama with biases": ("llama", {}),
    "tied llama": ("llama", {"tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}}),
    "other divisors": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "linear scaling": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "qwen2": ("qwen2", FULL | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", FULL | {"head_dim": 128}),
}


def written(path, kind="llama", options=(), types=(*BLOCK_FORMATS, None)):
    theirs, types = decoder(kind, **WIDE | dict(options)), itertools.cycle(types)
    write_model(path, theirs, lambda name: next(types))
    return theirs


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    torch.manual_seed(0)
    return (path := tmp_path_factory.mktemp("gguf") / "a model.gguf"), written(path, *FILES["tied llama"])


@pytest.mark.parametrize("name", FILES)
def test_logits_and_greedy_text(tmp_path, name):
    theirs, inputs = written(tmp_path / "m.gguf", *FILES[name]), padded_batch()
    ours = bt.load_gguf(tmp_path / "m.gguf")
    assert type(ours) is type(theirs) and not ours.training and (ours.dtype, ours.device.type) == (torch.float32, "cpu")
    assert_near(ours.model.rotary_emb.inv_freq.log(), theirs.model.rotary_emb.inv_freq.log())
    assert (ours.config.rope_parameters["rope_type"] == "longrope") == (name == "other divisors")
    other = greedy(theirs, inputs)
    for cache in ("dynamic", "static"):
        mine = greedy(ours, inputs, cache_implementation=cache, pad_token_id=0)
        assert torch.equal(mine[0], other[0])
        assert_near(mine[1], other[1])


def test_nothing_is_expanded_and_tied_weights_stay_one(small):
    models = []
    ran = ops_of(lambda: models.append(bt.load_gguf(small[0])) or greedy(models[0], padded_batch(), 2))
    assert "brotensor::gguf_linear" in ran and "brotensor::gguf_dequantize" not in ran
    held = {t.data_ptr(): t.nbytes for t in models[0].state_dict().values()}
    assert sum(held.values()) < small[0].stat().st_size


def test_it_compiles_trains_and_unpatches(small):
    ours, theirs, ids = bt.load_gguf(str(small[0])), small[1], torch.arange(1, 9)[None]
    breaks, mine = graph_breaks(ours, ids, labels=ids, use_cache=False)
    assert breaks == 0
    norms = [model.model.layers[0].input_layernorm.weight.requires_grad_() for model in (ours, theirs)]
    assert_near(*torch.autograd.grad(mine.loss + theirs(ids, labels=ids).loss, norms), 1e-4)
    bt.unpatch(ours)
    assert_near(ours(ids).logits, theirs(ids).logits)


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"int8_activations": True}])
def test_options(small, options):
    ours, ids = bt.load_gguf(small[0], **options), torch.arange(1, 9)[None]
    mine, other = ours(ids).logits, small[1](ids).logits
    assert mine.dtype == ours.dtype == options.get("dtype", torch.float32)
    assert ours.model.rotary_emb.inv_freq.dtype == torch.float32 and 1e-4 < (mine - other).norm() / other.norm() < 0.05


def test_every_tensor_goes_to_the_device(small):
    ours = bt.load_gguf(small[0], device="meta")
    assert {t.device.type for t in (*ours.parameters(), *ours.buffers())} == {"meta"}


def test_a_file_of_half_floats_keeps_its_dtype_and_can_be_saved(tmp_path):
    theirs = decoder(**WIDE, tie_word_embeddings=True).half()
    write_model(tmp_path / "m.gguf", theirs, lambda name: None)
    (ours := bt.load_gguf(tmp_path / "m.gguf")).save_pretrained(tmp_path)
    assert ours.dtype == torch.float16 and ours.lm_head.weight is ours.model.embed_tokens.weight
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    with pytest.raises(bt.GGUFError, match="int8_activations needs quantised weights"):
        bt.load_gguf(tmp_path / "m.gguf", int8_activations=True)


def test_a_packed_model_is_not_saved_in_a_form_that_nothing_reads(small, tmp_path):
    with pytest.raises(NotImplementedError, match="from_pretrained could not read packed weights back"):
        bt.load_gguf(small[0]).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"general.architecture": "gemma2"}, "the architecture 'gemma2' is not supported, only llama, qwen2, qwen3"),
        ({"llama.expert_count": 8}, "a mixture of experts is not supported"),
        ({"llama.block_count": None}, "the key llama.block_count is missing"),
        ({"llama.block_count": 2**30}, "the matrix blk.1073741823.ffn_down.weight is missing"),
        ({"llama.block_count": 1}, "it has tensors that a llama model would not use, such as 'blk.1.attn_k.weight'"),
        ({"llama.attention.head_count": [4, 4]}, "llama.attention.head_count must be a positive int, got [4, 4]"),
        ({"llama.attention.head_count_kv": 3}, "4 heads cannot share 3 key heads"),
        ({"llama.attention.head_count_kv": 4}, "blk.0.attn_k.weight must have shape [256, 256], got [128, 256]"),
        ({"llama.attention.sliding_window": 8}, "a sliding window of 8 tokens is not supported"),
        ({"llama.rope.dimension_count": 32}, "rotating 32 of a head's 64 features is not supported"),
        ({"llama.rope.freq_base": float("nan")}, "llama.rope.freq_base must be a positive float, got nan"),
        ({"llama.rope.scaling.type": "longrope"}, "the RoPE scaling 'longrope' is not supported"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "llama.rope.scaling.attn_factor is not supported"),
        ({"rope_freqs.weight": torch.zeros(32)}, "rope_freqs.weight must hold 32 positive numbers"),
        ({"blk.1.attn_v.weight": None}, "the tensor blk.1.attn_v.weight is missing"),
        ({"output_norm.weight": torch.ones(256).int()}, "output_norm.weight must hold floats, got torch.int32"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_with_its_cause(small, monkeypatch, change, reason):
    file = bt.read_gguf(small[0])
    ((name, value),) = change.items()
    entries = file.tensors if name.endswith(".weight") else file.metadata
    entries.pop(name) if value is None else entries.update(change)
    monkeypatch.setattr(_gguf, "open_gguf", lambda path, expanded: file)
    with pytest.raises(bt.GGUFError) as error:
        bt.load_gguf(small[0])
    assert str(error.value).startswith(f"{small[0]}: ") and reason in str(error.value)


def test_a_type_without_a_kernel_is_refused_rather_than_expanded(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("output.weight", torch.zeros(1, 110, dtype=torch.uint8).numpy(), raw_dtype=Type.Q3_K)
    finish(writer)
    with pytest.raises(bt.GGUFError, match=r"'output.weight' has type Q3_K, which cannot stay packed; use a file"):
        bt.load_gguf(tmp_path / "m.gguf")
    with pytest.raises(ValueError, match=r"load_gguf: dtype must be float32, float16 or bfloat16, got torch.float64"):
        bt.load_gguf(tmp_path / "m.gguf", dtype=torch.float64)


def test_smollm2_chats_with_transformers_tokenizer_and_stops(packed):  # noqa: F811
    path, theirs = packed
    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    mine = greedy(bt.load_gguf(path), inputs, 40)[0]
    assert torch.equal(mine, greedy(theirs, inputs, 40)[0])
    assert tokenizer.decode(mine[0]).endswith("Paris.<|im_end|>")


def test_loading_and_generating_take_about_the_files_size(packed):  # noqa: F811
    code = f"""
import torch, brotensor_torch as bt
from processes import peak_bytes
from transformers import AutoModelForCausalLM, LlamaForCausalLM
before = peak_bytes()
bt.load_gguf({str(packed[0])!r}).generate(torch.tensor([[5, 6]]), max_new_tokens=2)
print(peak_bytes() - before)
"""
    assert int(python(code)[0]) < 1.6 * packed[0].stat().st_size < sum(p.nbytes for p in packed[1].parameters()) / 3
