"""The fused inference step, against the unpatched model."""

import copy
import gc
import io
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import brotensor_torch as bt
from brotensor_torch.integrations import _replay
from brotensor_torch.integrations._decoder_layer import FusedLayer
from tests.support.models import assert_near, decoder, greedy, ops_of, padded_batch, patched

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")  # its name in every release that we allow

KINDS = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3"]
FUSED = "brotensor::qkv_rope_append"
PROMPT = {"input_ids": torch.arange(1, 10)[None]}
TOKEN = torch.tensor([[7]])


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def layer_runs(monkeypatch):
    """Gains an entry whenever Python runs a fused layer."""
    runs, run = [], FusedLayer.__call__
    monkeypatch.setattr(FusedLayer, "__call__", lambda *args: runs.append(1) or run(*args))
    return runs


def pair(kind="llama", **options):
    return patched(theirs := decoder(kind, **options)), theirs


def assert_same_text(ours, theirs, inputs, count=14, **options):
    mine, other = (greedy(model, inputs, count, **options) for model in (ours, theirs))
    assert torch.equal(mine[0], other[0])
    assert_near(mine[1], other[1])


def started(model, steps=3):
    """A cache on which a step has been recorded and replayed."""
    cache = transformers.DynamicCache(config=model.config)
    for ids in (PROMPT["input_ids"], *[TOKEN] * steps):
        model(ids, past_key_values=cache)
    return cache


def next_logits(model, cache, ids=TOKEN):
    return model(ids, past_key_values=cache).logits


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_text_through_several_growths_of_the_cache(kind, attention):
    ours, theirs = pair(kind, attn_implementation="eager" if kind == "gemma2" else attention)
    assert_same_text(ours, theirs, PROMPT, 75)
    assert_same_text(ours, theirs, padded_batch(), 40)
    names = ops_of(lambda: greedy(ours, padded_batch(), 4))
    assert FUSED in names and "brotensor::rope_apply" not in names


def test_python_runs_the_layers_for_the_prompt_and_for_one_token(layer_runs):
    greedy(pair()[0], PROMPT, 20)
    assert len(layer_runs) == 2 * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types(dtype):
    ours, theirs = pair("qwen3")
    found = next_logits(ours.to(dtype), started(ours))
    assert found.dtype == dtype
    assert_near(found.float(), next_logits(theirs, started(theirs)), 10 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("qtype", "rounds"), [("Q4_0", False), ("Q8_0", True), ("int8", False), ("int8", True)])
def test_packed_weights_are_read_where_they_are(qtype, rounds):
    bt.quantize_(theirs := decoder(), qtype, int8_activations=rounds)
    ours = patched(theirs)
    cache = started(ours)
    assert_near(next_logits(ours, cache), next_logits(theirs, started(theirs)), 0.05 if rounds else 2e-5)
    assert FUSED in ops_of(lambda: next_logits(ours, cache))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "temperature": 0.7, "repetition_penalty": 1.2, "num_return_sequences": 2},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": None},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_of_generating(kind, options):
    texts, helper = [], decoder(kind)
    for model, assistant in zip(pair(kind), (patched(helper), helper), strict=True):
        torch.manual_seed(1)
        given = {"assistant_model": assistant} if "assistant_model" in options else options
        texts.append(model.generate(PROMPT["input_ids"].repeat(1, 2), max_new_tokens=16, **given))
    assert torch.equal(*texts)


def test_streamers_and_stopping_criteria_see_each_token():
    class Collector(list):
        put, end = list.append, lambda self: None

    seen = []
    for model in pair():
        seen.append(Collector())
        stop = [lambda ids, scores, **_: torch.tensor([ids.shape[1] == 15])]
        model.generate(**PROMPT, max_new_tokens=20, streamer=seen[-1], stopping_criteria=stop)
    assert [t.tolist() for t in seen[0]] == [t.tolist() for t in seen[1]] and len(seen[0]) == 7


def saved_and_loaded(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_cache_is_transformers_own_and_serves_either_model(kind, duplicate):
    ours, theirs = pair(kind)
    mine, other = started(ours), started(theirs)
    for layer, wanted in zip(mine.layers, other.layers, strict=True):
        assert type(layer) is type(wanted) and vars(layer).keys() == vars(wanted).keys()
        assert layer.get_seq_length() == wanted.get_seq_length()
        assert_near(layer.keys, wanted.keys)
        assert_near(layer.values, wanted.values)
    for ids in (TOKEN, PROMPT["input_ids"], TOKEN):
        crossed = next_logits(theirs, duplicate(mine), ids), next_logits(ours, duplicate(other), ids)
        wanted = next_logits(theirs, other, ids)
        for found in (*crossed, next_logits(ours, mine, ids)):
            assert_near(found, wanted)


def test_a_cache_that_knows_no_windows():
    ours, theirs = pair("mistral")
    mine, other = (greedy(m, PROMPT, past_key_values=transformers.DynamicCache()) for m in (ours, theirs))
    assert_near(mine[1], other[1])


def test_it_grows_in_place_and_never_rewrites_what_it_has_shown():
    ours, theirs = pair()
    mine, other = started(ours), started(theirs)
    shown, before = mine.layers[0].keys, mine.layers[0].keys.clone()
    next_logits(ours, mine), next_logits(theirs, other)
    assert mine.layers[0].keys.data_ptr() == shown.data_ptr()
    for cache in (mine, other):
        cache.crop(-3)
        cache.layers[1].values.mul_(2)
    for _ in range(3):
        assert_near(next_logits(ours, mine, TOKEN + 1), next_logits(theirs, other, TOKEN + 1))
    assert torch.equal(shown, before)


def test_a_cache_from_inference_mode_is_continued_outside_it():
    ours, theirs = pair()
    with torch.inference_mode():
        cache = started(ours)
    assert_near(next_logits(ours, cache), next_logits(theirs, started(theirs)))


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


CHANGES = {
    "a weight in place": lambda layer: layer.mlp.up_proj.weight.mul_(2),
    "a weight's data": lambda layer: setattr(layer.mlp.up_proj.weight, "data", 2 * layer.mlp.up_proj.weight),
    "a parameter": lambda layer: setattr(layer.mlp.up_proj, "weight", torch.nn.Parameter(layer.mlp.up_proj.weight * 2)),
    "a bias": lambda layer: setattr(layer.self_attn.o_proj, "bias", None),
    "a child": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "a number": lambda layer: setattr(layer.self_attn, "scaling", 2.0),
    "an eps": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    "a hook": lambda layer: layer.self_attn.v_proj.register_forward_hook(lambda module, args, y: 2 * y),
    "a pre-hook": lambda layer: layer.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "a forward": lambda layer: setattr(layer.mlp, "forward", doubled(layer.mlp.forward)),
    "packing": lambda layer: bt.quantize_(layer, "Q4_0"),
    "a parametrisation": lambda layer: torch.nn.utils.parametrize.register_parametrization(
        layer.mlp.up_proj, "weight", torch.nn.ReLU()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_tokens_takes_effect(change):
    logits = []
    for model in pair():
        cache = started(model)
        unchanged = next_logits(model, copy.deepcopy(cache))
        CHANGES[change](model.model.layers[1])
        logits.append(next_logits(model, cache))
        assert not torch.allclose(logits[-1], unchanged, atol=1e-3)
    assert_near(*logits)


@pytest.mark.parametrize("change", ["layer", "norm", "rotation", "cache", "global hook", "order"])
def test_so_does_a_change_of_the_code(change, monkeypatch, request):
    ours, theirs = pair()
    caches, llama = (started(ours), started(theirs)), transformers.models.llama.modeling_llama
    unchanged = next_logits(theirs, copy.deepcopy(caches[1]))
    if change == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(
            lambda module, args, y: 2 * y if isinstance(module, llama.LlamaMLP) else y
        )
        request.addfinalizer(hook.remove)
    elif change == "order":
        for model in (ours, theirs):
            model.model.layers = model.model.layers[::-1]
    elif change == "cache":
        update = transformers.DynamicLayer.update
        monkeypatch.setattr(transformers.DynamicLayer, "update", lambda self, k, v, **_: update(self, k, 9 * v))
    elif change == "rotation":
        monkeypatch.setattr(llama, "rotate_half", doubled(llama.rotate_half))
    else:
        kind = llama.LlamaDecoderLayer if change == "layer" else llama.LlamaRMSNorm
        monkeypatch.setattr(kind, "forward", doubled(kind.forward))
    wanted = next_logits(theirs, caches[1])
    assert not torch.allclose(wanted, unchanged, atol=1e-3)
    assert_near(next_logits(ours, caches[0]), wanted)


def test_adapters_are_honoured_and_once_merged_are_fused():
    adapted = []
    for model in pair():
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)))
    assert_same_text(*adapted, PROMPT)
    merged = adapted[0].merge_and_unload()
    assert_same_text(merged, adapted[1], PROMPT)
    assert FUSED in ops_of(lambda: greedy(merged, PROMPT, 2))


def test_hidden_states_are_given_and_later_calls_are_fused_again():
    ours, theirs = pair()
    mine, other = (
        m.generate(**PROMPT, max_new_tokens=3, output_hidden_states=True, return_dict_in_generate=True).hidden_states
        for m in (ours, theirs)
    )
    for step, wanted in zip(mine, other, strict=True):
        assert_near(torch.stack(step), torch.stack(wanted))
    assert FUSED in ops_of(lambda: greedy(ours, PROMPT, 2))


@pytest.mark.parametrize("queries", [1, 3])
def test_a_callers_own_mask_keeps_its_biases(queries):
    mask, ids = torch.randn(1, 1, queries, 12 + queries), TOKEN.repeat(1, queries)
    assert_near(*(m(ids, attention_mask=mask, past_key_values=started(m)).logits for m in pair()))


def test_dropout_gradients_autocast_and_modes_go_layer_by_layer():
    ours = pair(attention_dropout=0.5)[0]
    cache = started(ours)
    for context in (torch.enable_grad(), torch.autocast("cpu"), FlopCounterMode(display=False)):
        with context:
            assert FUSED not in ops_of(lambda: ours(**PROMPT))
    ours.train()
    assert FUSED not in ops_of(lambda: next_logits(ours, cache))


def test_the_report_skip_and_unpatch():
    model = decoder()
    assert "model.<step>" in bt.patch(model).swapped
    assert FUSED in ops_of(lambda: pickle.loads(pickle.dumps(model))(**PROMPT))
    assert "skip holds" in bt.patch(model, skip=["*.o_proj"]).left["model.<step>"]
    assert FUSED not in ops_of(lambda: model(**PROMPT))
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    assert bt.patch(model).left["model.<step>"] == "a LlamaMLP has hooks"
    bt.unpatch(model)
    assert vars(model.model).keys() == vars(decoder().model).keys()


def test_a_step_keeps_neither_a_model_nor_a_cache_alive():
    model = pair()[0]
    kept, dropped = started(model), weakref.ref(started(model).layers[0].keys.untyped_storage())
    assert dropped() is None
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None and kept.get_seq_length() == 12


def test_a_graph_reads_its_own_inputs_and_is_captured_again_for_a_weight_that_has_moved(monkeypatch):
    """With a stand-in for CUDA's capture, which keeps only what a graph does: the tensors that it was made on."""
    captures = []

    def capture(run, device):
        captures.append(output := torch.empty(3, 1, 64))
        return lambda: output.copy_(run()), output

    monkeypatch.setattr(_replay, "_has_graphs", lambda t: True)
    monkeypatch.setattr(_replay, "_capture", capture)
    ours, theirs = pair("qwen3")

    def move_a_weight(ids, scores):
        if ids.shape[1] == 27:
            ours.model.layers[0].mlp.up_proj.weight.data = ours.model.layers[0].mlp.up_proj.weight.clone()
        return scores

    assert_same_text(ours, theirs, padded_batch(), logits_processor=[move_a_weight])
    assert len(captures) == 2
