"""`patch` recognises a layer by what its code computes, and leaves any that differs."""

import copy
import importlib.util
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import brotensor_torch as bt
from brotensor_torch.integrations._eager_attention import eager_form
from tests.support.models import assert_near, decoder, greedy, ops_of, padded_batch, patched, shaken

X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))
LAYER = """
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import repeat_kv

CLAMPS = False

def halves(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)

{functions}

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.tiny, self.limit, self.act = nn.Parameter(torch.randn(16)), 0.01, 1e4, nn.GELU()
        self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        {body}
"""


@pytest.fixture
def module_with(tmp_path):
    """A user's own file."""

    def write(body="return x", functions=""):
        (path := tmp_path / "own.py").write_text(
            LAYER.format(body=body.replace("; ", "\n        "), functions=functions)
        )
        spec = importlib.util.spec_from_file_location("own", path)
        patch.setitem(importlib.sys.modules, "own", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    with pytest.MonkeyPatch.context() as patch:
        yield write


ROOT = "(x.pow(2).mean(-1, keepdim=True) + self.tiny).rsqrt()"


@pytest.mark.parametrize(
    "body",
    [
        f"return x * {ROOT}",
        f"return (1 + self.gain) * (x * {ROOT})",
        "y = x.float(); return (self.gain * (y / torch.sqrt(self.tiny + (y * y).mean(dim=-1, keepdim=True)))).type_as(x)",
        "return self.gain * x * (x.square().sum(-1, keepdim=True) / x.shape[-1] + self.tiny) ** -0.5",
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_rms_norm_however_it_is_written(module_with, body, dtype):
    theirs, state = module_with(body).Layer(), torch.get_rng_state()
    ours = copy.deepcopy(theirs)
    assert bt.patch(ours).swapped[""] == "rms_norm"
    assert torch.equal(torch.get_rng_state(), state)
    assert "brotensor::rms_norm" in ops_of(lambda: ours(X.to(dtype)))
    assert_near(ours(X.to(dtype)), theirs(X.to(dtype)), 1e-5 if dtype == torch.float32 else 0.02)
    assert torch.equal(pickle.loads(pickle.dumps(ours))(X), ours(X))


@pytest.mark.parametrize(
    "body",
    [
        f"return self.gain * x.clamp(-self.limit, self.limit) * {ROOT}",  # which no small input shows
        f"return (self.gain * x * {ROOT}).clamp(max=1e4)",
        f"return self.gain * x * {ROOT} + 1e-7",
        f"return x if x.shape[1] > 4096 else self.gain * x * {ROOT}",
        f"return x.relu() if CLAMPS else self.gain * x * {ROOT}",
        f"self.seen = x; return self.gain * x * {ROOT}",
        f"x *= {ROOT}; return x",
        "return self.gain * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.tiny)",
        "return self.gain * x * (x.pow(2).mean(1, keepdim=True) + self.tiny).rsqrt()",
        f"return self.gain * (x - x.mean(-1, keepdim=True)) * {ROOT}",
    ],
)
def test_a_norm_that_differs_is_left(module_with, body):
    assert bt.patch(module_with(body).Layer()).left[""] == "patch has no rule for its class"


def test_a_file_that_was_edited_after_its_import_is_not_believed(module_with, tmp_path):
    layer = module_with(f"return (x * {ROOT}).clamp(max=1e4)").Layer()
    (tmp_path / "own.py").write_text(LAYER.format(body=f"return x * {ROOT}", functions=""))
    assert "" in bt.patch(layer).left


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("return self.c(self.act(self.a(x)) * self.b(x))", "geglu_exact"),
        ("up = self.b(x); up = up * F.silu(self.a(x)); return self.c(up)", "swiglu"),
        ("g, u = self.a(x).chunk(2, -1); h = self.act(g) * u; return h + h", "geglu_exact"),
        ("h = self.a(x); h = self.act(h); return self.b(h)", "linear"),
        ("h = self.a(x); y = self.act(h); return y + h", None),
        ("return self.act(x) * self.gain", None),  # which broadcasts
        ("return self.act(x) * 2", None),
        ("s = self.a(x[:, :1]); return x * (1 + s) + s", "modulate"),
    ],
)
@torch.no_grad()
def test_expressions(module_with, body, op):
    theirs = module_with(body).Layer()
    ours = patched(theirs)
    assert_near(ours(X), theirs(X))
    ran = ops_of(lambda: ours(X))
    assert (f"brotensor::{op}" in ran and "aten::gelu" not in ran) if op else "aten::gelu" in ran


def test_a_gated_mlp_saves_its_input_and_its_first_products_alone():
    theirs = modeling_llama.LlamaMLP(
        transformers.LlamaConfig(hidden_size=32, intermediate_size=4096, num_attention_heads=2)
    )
    ours, x = patched(theirs), torch.randn(256, 32, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = ours(x)
    kept = sum(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    assert kept == 4 * 256 * (2 * 4096 + 32)
    for _ in range(2):
        found = torch.autograd.grad(y.square().sum(), [x, *ours.parameters()], retain_graph=True)
    for mine, other in zip(
        found, torch.autograd.grad(theirs(x).square().sum(), [x, *theirs.parameters()]), strict=True
    ):
        assert_near(mine, other)
    ours.down_proj.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("formula", "is_taken"),
    [
        ("x * cos[:, None] + halves(x) * sin[:, None]", True),
        ("x * cos[:, None] - halves(x) * sin[:, None]", False),
        ("(x * cos[:, None] + halves(x) * sin[:, None]).clamp(max=1e4)", False),
    ],
)
def test_a_rotation(module_with, formula, is_taken):
    theirs = module_with("return rotate(x, *self.tables)", f"def rotate(x, cos, sin):\n    return {formula}").Layer()
    ours, x = patched(theirs), torch.randn(2, 3, 5, 8)
    for angles, is_paired in ((torch.randn(2, 5, 4).repeat(1, 1, 2), True), (torch.randn(2, 5, 8), False)):
        ours.tables = theirs.tables = angles.cos(), angles.sin()
        assert_near(ours(x), theirs(x))
        assert ("brotensor::rope_apply" in ops_of(lambda: ours(x))) == (is_taken and is_paired)
    ours.tables[0].copy_(torch.randn(2, 5, 4).repeat(1, 1, 2))
    assert_near(ours(x), theirs(x))


EAGER = """
def attend(module, q, k, v, attention_mask, scaling, dropout=0.0, **kwargs):
    k, v = repeat_kv(k, module.num_key_value_groups), repeat_kv(v, module.num_key_value_groups)
    weights = F.dropout(({}).softmax(-1), dropout, module.training)
    return (weights @ v).transpose(1, 2), weights
"""


def test_an_eager_attention(module_with):
    def form(scores):
        return eager_form(module_with(functions=EAGER.format(scores)).attend)

    assert form("q * scaling @ k.mT + attention_mask").ignored == ("softcap", "position_bias", "s_aux", "sinks")
    assert form("q @ k.mT * scaling") is None
    assert form("(q @ k.mT * scaling).clamp(max=100) + attention_mask") is None


@pytest.mark.parametrize("kind", ["siglip_vision_model", "bert", "olmo2"])
def test_eager_attention_still_gives_its_weights(kind):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, vocab_size=50, pad_token_id=0, eos_token_id=1)
    theirs = shaken(transformers.AutoModel.from_config(config, attn_implementation="eager"))
    ours, x = patched(theirs), torch.randn(1, 3, 32, 32) if "vision" in kind else torch.arange(1, 7)[None]
    with torch.no_grad():
        assert_near(*(torch.stack(model(x, output_attentions=True).attentions) for model in (ours, theirs)))
        assert "aten::softmax" not in ops_of(lambda: ours(x)) or "vision" in kind  # whose head has torch's attention
        seen = []
        layer = next(
            each
            for each in ours.modules()
            if type(each).__name__.endswith(("SelfAttention", "pAttention", "2Attention"))
        )
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output[1]))
        ours(x)
    assert_near(seen[0], theirs(x, output_attentions=True).attentions[0])


@pytest.mark.parametrize(
    ("kind", "options", "is_fused"),
    [
        ("ernie4_5", {}, True),  # which rotates neighbours
        ("glm4", {}, True),  # with joined gates, four norms, and half of each head rotated
        ("seed_oss", {}, True),
        ("mixtral", {"num_local_experts": 4}, True),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, True),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6}, True),
        ("granite", {"residual_multiplier": 0.5}, False),
        ("olmo2", {}, False),  # whose norm spans all heads
        ("olmo", {"clip_qkv": 1e4}, False),
        ("ministral3", {}, False),  # which scales far queries
    ],
)
def test_a_decoder_takes_the_fused_step_if_its_layers_have_that_shape(kind, options, is_fused):
    theirs, inputs = decoder(kind, **options), padded_batch()
    ours = copy.deepcopy(theirs)
    assert ("model.<step>" in bt.patch(ours).swapped) == is_fused
    assert ("brotensor::qkv_rope_append" in ops_of(lambda: greedy(ours, inputs, 2))) == is_fused
    assert_near(greedy(ours, inputs)[1], greedy(theirs, inputs)[1], 1e-4)


@pytest.mark.parametrize("kind", ["doge", "recurrent_gemma"])
def test_models_that_read_more_of_an_eager_mask_than_what_it_hides(kind):
    theirs, inputs = decoder(kind, "eager", num_hidden_layers=3), padded_batch()
    real = inputs["attention_mask"].bool()
    assert_near(patched(theirs)(**inputs).logits[real], theirs(**inputs).logits[real], 1e-4)


def test_torchs_rms_norm():
    theirs = shaken(nn.RMSNorm(16))
    assert "brotensor::rms_norm" in ops_of(lambda: patched(theirs)(X))
    assert_near(patched(theirs)(X * 1e-3), F.rms_norm(X * 1e-3, (16,), theirs.weight))
