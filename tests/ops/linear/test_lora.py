import copy
import re

import finetune
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import brotensor_torch as bt
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves

BASES = pytest.mark.parametrize("qtype", [None, "int8", "Q4_0"])


def adapted(qtype, **options):
    base = torch.nn.Linear(64, 24)
    return bt.nn.LoRALinear(bt.nn.PackedLinear.from_float(base, qtype) if qtype else base, 4, **options)


@BASES
def test_the_state_holds_alpha(qtype):
    trained, fresh, x = adapted(qtype, alpha=0.1), adapted(qtype), torch.randn(3, 64)
    torch.nn.init.normal_(trained.up)
    fresh.load_state_dict(state := trained.state_dict())
    assert fresh.alpha == 0.1 and torch.equal(fresh(x), trained(x))
    with pytest.raises(RuntimeError, match="alpha must be a tensor of one finite number"):
        fresh.load_state_dict(state | {"alpha": torch.tensor(torch.nan)})


def test_it_is_the_merged_weight(backend):
    inputs = x, weight, bias, down, up, gate = leaves((5, 9), (7, 9), (7,), (3, 9), (7, 3), (3,), device=backend.device)
    theirs = F.linear(x, weight + 0.5 * (up * gate) @ down, bias)
    assert_same_function(bt.lora_linear(x, weight, bias, down, up, 0.5, gate), theirs, inputs)


def test_the_backward_repeats_no_large_product():
    x, down, up = leaves((5, 32), (2, 32), (48, 2))
    y = bt.lora_linear(x, torch.randn(48, 32), None, down, up)
    with torch.profiler.profile(record_shapes=True) as profile:
        y.sum().backward()
    weights = [event.input_shapes[1] for event in profile.events() if event.name == "brotensor::linear"]
    assert [32, 48] in weights and [48, 32] not in weights


@BASES
def test_a_layer_starts_as_its_base_and_trains_only_its_adapter(qtype):
    layer, (x,) = adapted(qtype, alpha=8), leaves((5, 64))
    assert_close(layer(x), layer.base(x))
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["down", "up"]
    torch.nn.init.normal_(layer.up)
    theirs = F.linear(x, layer.base.weight + 2 * layer.up @ layer.down, layer.base.bias)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_same_function(compiled(x), theirs, [x, layer.down, layer.up])
    assert_close(layer.merged()(x), layer(x))


@BASES
def test_its_state_round_trips(qtype):
    first, second, x = adapted(qtype), adapted(qtype), torch.randn(5, 64)
    torch.nn.init.normal_(first.up)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert torch.equal(first(x), second(x))
    assert [key for key in first.state_dict() if not key.startswith("base.")] == ["down", "up", "alpha"]


@BASES
def test_half_activations_train_float32_adapters(qtype):
    layer, x = adapted(qtype), torch.randn(5, 64)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    layer.base.bfloat16()
    layer(x.bfloat16()).sum().backward()
    assert layer.up.grad.dtype == torch.float32 and layer.up.grad.any()


def test_dropout_reaches_only_the_update_and_only_in_training():
    layer, x = adapted(None, dropout=0.5), torch.randn(5, 64)
    assert_close(layer(x), layer.base(x))
    torch.nn.init.normal_(layer.up)
    assert not torch.equal(layer(x), layer(x))
    assert_close(layer.eval()(x), layer.merged()(x))


def test_a_hook_on_the_base_runs():
    layer = adapted(None)
    layer.base.register_forward_hook(lambda module, inputs, y: y * 0)
    assert not layer(torch.randn(5, 64)).any()


@pytest.mark.parametrize(
    ("name", "value"), [("base", torch.nn.ReLU()), ("rank", 0), ("alpha", torch.nan), ("dropout", 1)]
)
def test_a_bad_argument_is_named_and_the_base_is_not_frozen(name, value):
    base = torch.nn.Linear(3, 3)
    with pytest.raises((TypeError, ValueError), match=f"^LoRALinear: {name} must"):
        bt.nn.LoRALinear(**{"base": base, "rank": 2, name: value})
    assert base.weight.requires_grad


def losses(capsys):
    return [float(n) for n in re.search(r"loss ([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups()]


@pytest.fixture
def tiny(smollm2, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=49152, initializer_range=0.2, **sizes)).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(smollm2).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_example_lowers_the_loss_and_saves_the_adapters(tiny, capsys, encoding):
    (tiny / "text").write_text("Zwölf Boxkämpfer jagen Viktor.\r\n" * 9, encoding)
    options = f"--steps 8 --tokens 16 --learning-rate 0.02 --no-compile --out {tiny}/out.safetensors".split()
    finetune.main(["--model", str(tiny), "--text", str(tiny / "text"), *options])
    before, after = losses(capsys)
    assert after < before - 0.5
    assert len(load_file(tiny / "out.safetensors")) == 2 * 7 * 2


@pytest.mark.parametrize(("content", "cause"), [(b"one", "needs more than 16"), (b"caf\xe9 au lait", "not UTF-8")])
def test_the_example_refuses_a_text_with_its_cause(tiny, content, cause):
    (tiny / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        finetune.main(["--model", str(tiny), "--text", str(tiny / "text"), "--tokens", "16"])


@pytest.mark.slow
def test_the_example_trains_smollm2_under_compile(smollm2, capsys):
    finetune.main(["--steps", "20"])
    before, after = losses(capsys)
    assert after < before - 0.1


def test_contract():
    assert_expected_inline(
        contract("lora_linear"),
        """\
brotensor::lora_linear(Tensor x, Tensor weight, Tensor? bias, Tensor down, Tensor up, float scale=1., Tensor? gate=None, str qtype="float", Tensor? scales=None, bool int8_activations=False) -> Tensor
x must have at least one dimension, got shape []
weight must have shape [11, 20], got [11, 19]
bias must have shape [11], got [4]
down must be [r, in], got shape [20]
down must be float32, float16 or bfloat16 beside float32 x, got int64
up must have shape [11, 4], got [4, 11]
scale must be finite, got inf
gate must broadcast to [..., r], which is [2, 3, 4], got shape [2, 4]
qtype must be float, int8 or a GGUF type, got 'Q4'
scales must be given for int8 alone, got float
int8_activations needs a packed weight, got a float one""",
    )
