"""`load_gguf`, against transformers with the same weights expanded."""

import contextlib
import copy
import itertools
import pickle
import shutil

import gguf
import pytest
import torch
import transformers

import brotensor_torch as bt
from brotensor_torch._gguf.reader import open_gguf
from brotensor_torch._ops.quant.formats import BLOCK_FORMATS, TUNED_FORMATS
from brotensor_torch.integrations._gguf_config import configuration
from brotensor_torch.integrations._gguf_keys import Unsuitable
from tests.support.gguf_files import Type, edited, finish, write_model
from tests.support.models import assert_near, decoder, graph_breaks, greedy, ops_of, padded_batch
from tests.support.processes import python

IDS = torch.arange(1, 9)[None]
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


def written(path, kind="llama", options=(), types=(*TUNED_FORMATS, None)):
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


@pytest.mark.parametrize("damage", ["zeros", "truncation"])
@pytest.mark.parametrize("half", [False, True])
def test_a_model_owns_its_weights(small, floats, tmp_path, half, damage):
    path = shutil.copyfile((floats if half else small)[0], tmp_path / "m.gguf")
    ours = bt.load_gguf(path)
    before = ours(IDS).logits
    path.write_bytes(bytes(path.stat().st_size if damage == "zeros" else 0))
    assert torch.equal(ours(IDS).logits, before)


def test_mmap_maps_them(small, tmp_path):
    path = shutil.copyfile(small[0], tmp_path / "m.gguf")
    ours = bt.load_gguf(path, mmap=True)
    assert torch.equal(ours(IDS).logits, bt.load_gguf(path)(IDS).logits)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert not ours.model.layers[1].mlp.down_proj.packed.any()


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    """An F16 file whose residual stream passes 65504, and the same model in float32."""
    torch.manual_seed(0)
    theirs = decoder(tie_word_embeddings=True)
    theirs.model.layers[0].mlp.down_proj.weight.detach().mul_(5e4)
    write_model(path := tmp_path_factory.mktemp("gguf") / "f16.gguf", theirs.half(), lambda name: None)
    assert not theirs(IDS).logits.isfinite().all()
    exact = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(theirs.config), dtype=torch.float32)
    exact.load_state_dict(theirs.state_dict())
    return path, exact.eval()


def test_half_matrices_stay_half_beside_float32_activations(floats):
    ours, theirs = bt.load_gguf(floats[0]), floats[1]
    assert ours.dtype == torch.float32 and ours.lm_head.weight is ours.model.embed_tokens.weight
    assert {(p.dim(), p.dtype) for p in ours.parameters()} == {(1, torch.float32), (2, torch.float16)}
    assert_near(ours(IDS).logits, theirs(IDS).logits)
    inputs = padded_batch()
    assert torch.equal(
        greedy(ours, inputs, cache_implementation="static", pad_token_id=0)[0], greedy(theirs, inputs)[0]
    )
    breaks, mine = graph_breaks(ours, IDS, labels=IDS, use_cache=False)
    mine.loss.backward()
    assert breaks == 0 and all(p.grad.dtype == p.dtype for p in ours.parameters())
    with pytest.raises(bt.GGUFError, match="int8_activations needs quantised weights"):
        bt.load_gguf(floats[0], int8_activations=True)


def test_such_a_model_is_saved_pickled_unpatched_cast_and_quantised(floats, tmp_path):
    ours, expected = bt.load_gguf(floats[0]), floats[1](IDS).logits
    ours.save_pretrained(tmp_path)
    assert_near(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, expected)
    assert_near(pickle.loads(pickle.dumps(ours))(IDS).logits, expected)
    assert copy.deepcopy(ours).bfloat16()(IDS).logits.dtype == torch.bfloat16
    bt.unpatch(ours)
    assert_near(ours(IDS).logits, expected)
    assert_near(*(bt.quantize_(model, "Q8_0")(IDS).logits for model in (ours, copy.deepcopy(floats[1]))))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_dtype_that_is_given_holds_for_every_tensor(floats, dtype):
    ours = bt.load_gguf(floats[0], dtype=dtype)
    assert {p.dtype for p in ours.parameters()} == {dtype} and isinstance(ours.lm_head, torch.nn.Linear)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in floats[1].named_parameters()]


def test_a_bfloat16_file_runs_in_bfloat16(tmp_path):
    write_model(tmp_path / "m.gguf", theirs := decoder().bfloat16(), lambda name: None)
    torch.testing.assert_close(bt.load_gguf(tmp_path / "m.gguf").state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_half_matrix_in_a_quantised_file_stays_half(small, tmp_path):
    table = small[1].model.embed_tokens.weight.detach().half()
    path = edited(small[0], tmp_path / "m.gguf", {"token_embd.weight": table})
    ours = bt.load_gguf(path)
    assert (ours.dtype, ours.lm_head.weight.dtype) == (torch.float32, torch.float16)
    assert_near(ours(IDS).logits, bt.load_gguf(path, dtype=torch.float32)(IDS).logits)


def with_biases(folder, kind, names):
    """A float file that has just these biases, and what its model gives."""
    theirs = decoder(kind, **({} if kind == "llama" else FULL))
    for name, layer in theirs.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.bias = torch.nn.Parameter(torch.randn(layer.out_features)) if name.endswith(names) else None
    write_model(folder / "m.gguf", theirs, lambda name: None)
    return bt.load_gguf(folder / "m.gguf"), theirs


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("llama", ("q_proj", "k_proj", "v_proj")),
        ("llama", ("1.mlp.up_proj",)),
        ("qwen2", ("q_proj",)),
        ("qwen3", ("1.self_attn.o_proj",)),
    ],
)
def test_any_biases_survive_saving(tmp_path, kind, names):
    ours, theirs = with_biases(tmp_path, kind, names)
    ours.load_state_dict(theirs.state_dict())  # which has only the file's
    ours.save_pretrained(tmp_path)
    again, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    for model in (ours, again):
        assert_near(model(IDS).logits, theirs(IDS).logits)
    bt.quantize_(ours, "int8", tables=True).load_state_dict(bt.quantize_(theirs, "int8", tables=True).state_dict())
    assert_near(ours(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize(("kind", "name"), [("qwen2", "o_proj"), ("qwen3", "down_proj"), ("llama", "lm_head")])
def test_a_bias_that_transformers_would_drop_is_used_and_prevents_saving(tmp_path, kind, name):
    ours, theirs = with_biases(tmp_path, kind, (name,))
    assert_near(ours(IDS).logits, theirs(IDS).logits)
    with pytest.raises(NotImplementedError, match=f"from_pretrained would drop .*{name}.bias"):
        ours.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_bidirectional_file_is_honoured_also_once_it_is_saved(tmp_path):
    write_model(tmp_path / "causal.gguf", theirs := decoder("qwen3", "eager", **FULL), lambda name: None)
    ours = bt.load_gguf(edited(tmp_path / "causal.gguf", tmp_path / "m.gguf", {"qwen3.attention.causal": False}))
    ours.save_pretrained(tmp_path)
    expected = theirs(IDS, attention_mask=torch.zeros(1, 1, 8, 8)).logits
    assert (expected - theirs(IDS).logits).abs().max() > 0.1
    for model in (ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_near(model(IDS).logits, expected)
        padded = torch.cat([IDS, IDS[:, :2]], 1)
        assert_near(model(padded, attention_mask=(torch.arange(10) < 8)[None]).logits[:, :8], expected)
    tokens = ours.generate(IDS, max_new_tokens=3)
    assert [ours(tokens[:, :end]).logits[0, -1].argmax() for end in (8, 9, 10)] == tokens[0, 8:].tolist()


def test_yarn_without_truncation(tmp_path):
    theirs = written(path := tmp_path / "m.gguf", "qwen2", FULL | {"rope_parameters": YARN | {"truncate": False}})
    edited(path, tmp_path / "truncated.gguf", {"qwen2.rope.scaling.yarn_truncate": True})
    ours, truncated = (bt.load_gguf(file).model.rotary_emb.inv_freq for file in (path, tmp_path / "truncated.gguf"))
    assert torch.equal(ours, theirs.model.rotary_emb.inv_freq) and not torch.equal(ours, truncated)


def test_generation_stops_at_the_end_tokens_and_never_gives_a_suppressed_one(small, tmp_path):
    first, second = bt.load_gguf(small[0])(IDS).logits[0, -1].topk(2).indices.tolist()
    tokens = [{second: "<|end_of_text|>"}.get(i, str(i)) for i in range(small[1].config.vocab_size)]
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.suppress_tokens": [first, 10**6]}
    ours = bt.load_gguf(edited(small[0], tmp_path / "m.gguf", keys))
    assert ours.generate(IDS, max_new_tokens=5)[0, 8:].tolist() == [second]


def test_every_key_of_the_gguf_package_changes_the_model_or_is_refused_or_is_listed_here(floats):
    def keys_of(group):
        for value in vars(group).values():
            if isinstance(value, type):
                yield from keys_of(value)
            elif isinstance(value, str) and value.startswith("{arch}."):
                yield value.format(arch="llama", dense="dense_2")

    with open_gguf(floats[0]) as header:
        header.metadata.update({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0})
        plain, ignored = configuration(header), set()
        for key in keys_of(gguf.Keys):
            with contextlib.suppress(Unsuitable):
                if configuration(header._replace(metadata=header.metadata | {key: 3})) == plain:
                    ignored.add(key.removeprefix("llama."))
    assert ignored == {
        *("vocab_size", "feed_forward_length", "expert_feed_forward_length", "pooling_type"),
        *("attention.layer_norm_epsilon", "rope.scaling.finetuned"),
    }


def test_keys_that_switch_features_off_are_accepted(small, tmp_path):
    off = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True, "attention.value_length": 64}
    off |= {"rope.scaling.yarn_beta_fast": 7.0, "final_logit_softcapping": 0.0, "attention.sliding_window": 0}
    path = edited(small[0], tmp_path / "m.gguf", {f"llama.{key}": value for key, value in off.items()})
    assert_near(bt.load_gguf(path)(IDS).logits, small[1](IDS).logits)


@pytest.mark.parametrize("name", ["llama with biases", "tied llama", "other divisors", "qwen2"])
def test_a_packed_model_is_saved_and_comes_back_the_same(name, tmp_path):
    theirs = written(tmp_path / "m.gguf", *FILES[name])
    ours = bt.load_gguf(tmp_path / "m.gguf", int8_activations=True, mmap=True)
    ours.save_pretrained(tmp_path, max_shard_size="200KB")
    again, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and again.num_parameters() == ours.num_parameters() == theirs.num_parameters()
    for model in (ours, again):
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name == "tied llama")
    bt.patch(again)
    assert torch.equal(again(IDS).logits, ours(IDS).logits)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"general.architecture": "bert"}, "the architecture 'bert' is not supported, only llama, mistral3, qwen2"),
        ({"llama.expert_count": 8}, "the matrix blk.1.ffn_down_exps.weight is missing"),
        ({"llama.block_count": None}, "the key llama.block_count is missing"),
        ({"llama.block_count": 2**30}, "the matrix blk.1073741823.ffn_down.weight is missing"),
        ({"llama.block_count": 1}, "it has tensors that a llama model would not use, such as 'blk.1.attn_k.weight'"),
        ({"llama.attention.head_count": [4, 4]}, "llama.attention.head_count must be a positive int, got [4, 4]"),
        ({"llama.attention.head_count_kv": 3}, "4 heads cannot share 3 key heads"),
        ({"llama.attention.head_count_kv": 4}, "blk.0.attn_k.weight must have shape [256, 256], got [128, 256]"),
        ({"llama.rope.dimension_count": 32}, "rotating 32 of a head's 64 features is not supported"),
        ({"llama.rope.freq_base": float("nan")}, "llama.rope.freq_base must be a positive float, got nan"),
        ({"llama.rope.scaling.type": "longrope"}, "the RoPE scaling 'longrope' is not supported"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "llama.rope.scaling.attn_factor is not supported"),
        ({"llama.rope.scaling.yarn_truncate": 0}, "llama.rope.scaling.yarn_truncate must be a bool, got 0"),
        ({"llama.attention.scale": 0.5}, "llama.attention.scale is not supported, got 0.5"),
        ({"llama.a_key_of_next_year": False}, "llama.a_key_of_next_year is not supported, got False"),
        ({"tokenizer.ggml.suppress_tokens": "all"}, "suppress_tokens must list integers, got 'all'"),
        ({"rope_freqs.weight": torch.zeros(32)}, "rope_freqs.weight must hold 32 positive numbers"),
        ({"blk.1.attn_v.weight": None}, "the tensor blk.1.attn_v.weight is missing"),
        ({"output_norm.weight": torch.ones(256).int()}, "output_norm.weight must hold floats, got torch.int32"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_with_its_cause(small, tmp_path, change, reason):
    with pytest.raises(bt.GGUFError) as error:
        bt.load_gguf(path := edited(small[0], tmp_path / "m.gguf", change))
    assert str(error.value).startswith(f"{path}: ") and reason in str(error.value)


def test_a_file_of_types_that_we_cannot_write_stays_packed_and_saves(tmp_path):
    types = [name for name in BLOCK_FORMATS if name not in TUNED_FORMATS]
    theirs, ids = written(tmp_path / "m.gguf", types=types), torch.arange(40)[None]
    ours = bt.load_gguf(tmp_path / "m.gguf")
    assert {layer.qtype for layer in ours.modules() if hasattr(layer, "qtype")} == set(types)
    assert_near(logits := ours(ids).logits, theirs(ids).logits)
    ours.save_pretrained(tmp_path / "saved")
    assert_near(type(ours).from_pretrained(tmp_path / "saved")(ids).logits, logits)


def test_an_unknown_type_is_refused(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("output.weight", torch.zeros(1, 292, dtype=torch.uint8).numpy(), raw_dtype=Type.Q8_K)
    finish(writer)
    with pytest.raises(bt.GGUFError, match=r"'output.weight' has the unknown type 15"):
        bt.load_gguf(tmp_path / "m.gguf")
    with pytest.raises(ValueError, match=r"load_gguf: dtype must be float32, float16 or bfloat16, got torch.float64"):
        bt.load_gguf(tmp_path / "m.gguf", dtype=torch.float64)


def test_smollm2_chats_with_transformers_tokenizer_and_stops(packed):
    path, theirs = packed
    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    mine = greedy(bt.load_gguf(path), inputs, 40)[0]
    assert torch.equal(mine, greedy(theirs, inputs, 40)[0])
    assert tokenizer.decode(mine[0]).endswith("Paris.<|im_end|>")


def test_loading_and_generating_take_about_the_files_size(packed):
    code = f"""
import torch, brotensor_torch as bt
from tests.support.processes import peak_bytes
from transformers import AutoModelForCausalLM, LlamaForCausalLM
before = peak_bytes()
bt.load_gguf({str(packed[0])!r}).generate(torch.tensor([[5, 6]]), max_new_tokens=2)
print(peak_bytes() - before)
"""
    assert int(python(code)[0]) < 1.6 * packed[0].stat().st_size < sum(p.nbytes for p in packed[1].parameters()) / 3


@pytest.mark.slow
@pytest.mark.parametrize("qtype", ["Q8_0", None])
def test_the_peak_of_loading_is_within_a_tenth_of_the_files_size(small, tmp_path, qtype):
    theirs = decoder(hidden_size=1024, head_dim=256, intermediate_size=2048, num_hidden_layers=16, vocab_size=32000)
    write_model(tmp_path / "bare.gguf", theirs.half(), lambda name: qtype)
    tokens = {"tokenizer.ggml.tokens": [f"token {i}" for i in range(32000)], "tokenizer.ggml.scores": [0.5] * 32000}
    path = edited(tmp_path / "bare.gguf", tmp_path / "m.gguf", tokens)
    code = f"""if True:
        import brotensor_torch as bt
        from tests.support.processes import peak_bytes
        bt.load_gguf({str(small[0])!r})  # imports all that loading needs
        before = peak_bytes()
        bt.load_gguf({str(path)!r})
        print(peak_bytes() - before)
    """
    assert 0.9 < int(python(code)[0]) / path.stat().st_size < 1.1
