"""transformers' continuous batching."""

import pytest
import torch
import transformers

import brotensor_torch as bt
from tests.support.gguf_files import write_model
from tests.support.models import decoder, patched

pytest.importorskip("transformers", "5.27")

NEW_TOKENS = 9
SHARED_START = list(range(40, 57))
PROMPTS = [[5], [*SHARED_START, 3, 4], list(range(1, 31)), [7, 8, 9], [*SHARED_START, 9]]


class Calls(torch.overrides.TorchFunctionMode):
    """The names of our ops that a model calls, in whichever thread."""

    def __init__(self, model):
        super().__init__()
        self.names = set()
        model.register_forward_pre_hook(lambda *_: self.__enter__() and None)
        model.register_forward_hook(lambda *_: self.__exit__(None, None, None))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(str(function))
        return function(*args, **kwargs or {})


def generate_batch(model, **options):
    """The batches are small, so that prompts are cut and mingle with decoding."""
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=16, **options)
    results = model.generate_batch(PROMPTS, generation, batching, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


def one_by_one(model):
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    rows = (torch.tensor([prompt]) for prompt in PROMPTS)
    return [
        model.generate(row, attention_mask=torch.ones_like(row), **options)[0, -NEW_TOKENS:].tolist() for row in rows
    ]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2"])
def test_a_patched_model_gives_the_tokens_of_generate(kind):
    theirs = decoder(kind)
    ours = patched(theirs)
    calls = Calls(ours)
    assert generate_batch(ours) == one_by_one(theirs)
    assert "brotensor.flash_attention_varlen.default" in calls.names
    # transformers has no block table for a sliding window.
    assert ("brotensor.flash_attention_decode.default" in calls.names) == (kind == "llama")
    assert ours.config._attn_implementation == theirs.config._attn_implementation


LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 12}
BY_NAME = {
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 6},
    "mistral": {"sliding_window": 5},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
}


@pytest.mark.parametrize("kind", BY_NAME)
def test_so_does_one_on_our_attention_by_name(kind):
    model = decoder(kind, "eager", **BY_NAME[kind])
    expected = one_by_one(model)
    model.set_attn_implementation("brotensor")
    assert generate_batch(model) == expected


def test_so_does_one_from_a_gguf_file(tmp_path):
    write_model(tmp_path / "model.gguf", decoder(attention_bias=False, mlp_bias=False), lambda name: "Q8_0")
    model = bt.load_gguf(tmp_path / "model.gguf")
    assert generate_batch(model) == one_by_one(model)


def test_so_does_one_with_a_layer_that_is_not_ours():
    model = decoder()
    expected = one_by_one(model)
    bt.patch(model, skip=["model.layers.0"])
    assert generate_batch(model) == expected


@pytest.mark.parametrize("blocks", [0, 20], ids=["gathered", "paged"])
def test_padded_and_compiled_steps(blocks):
    model, compiled = patched(decoder()), transformers.CompileConfig(backend="aot_eager", mode=None, dynamic=True)
    torch.compiler.reset()
    assert generate_batch(model, decode_compile_config=compiled, max_blocks_per_request=blocks) == one_by_one(model)
