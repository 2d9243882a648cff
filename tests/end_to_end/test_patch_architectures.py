"""Every architecture that can be built tiny, by name and patched, beside its eager self."""

import contextlib

import pytest
import torch

import brotensor_torch as bt
from tests.support.architectures import TASKS, tiny
from tests.support.models import assert_near

pytestmark = pytest.mark.filterwarnings("ignore")

# One of each kind of trouble, for the default suite: an attention of its own, a table of classes, masks that are also
# read by a router, sinks, masks that must be floats, positions that no mask follows, and convolutions.
SAMPLES = {
    "CausalLM": "bloom git gpt_oss deepseek_v4 gpt2 mistral lfm2",
    "MaskedLM": "mpnet bert",
    "Seq2SeqLM": "nllb-moe",
}
EVERY = [
    pytest.param(task, name, marks=() if name in SAMPLES.get(task, "").split() else pytest.mark.slow)
    for task, names in TASKS.items()
    for name in names
]
# Here transformers' own two attentions differ. RecurrentGemma's recurrence reads the padded positions, which eager
# attention fills from later tokens, and PaliGemma is bidirectional wherever sdpa is given no mask.
EAGER_IS_ODD = {"recurrent_gemma", "paligemma"}
# Their code looks like that of models which are refused.
ACCEPTED = {"longt5", "switch_transformers", "got_ocr2", "granite_speech"}
# And these have sinks, which "sdpa" cannot take.
ACCEPTED |= {"gpt_oss", "deepseek_v4", "flint", "granite_swa", "hy_v4", "inkling2_text", "mimo_v2_flash"}


def assert_same_results(found, expected):
    for label, result in found.items():
        assert_near(result, expected[label], 1e-3, label)


@torch.no_grad()
def assert_packed_sequences_stay_apart(model):
    """Or that they are refused. The second's logits must not depend on the first's tokens."""
    positions, offsets = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3]]), torch.tensor([0, 5, 9], dtype=torch.int32)
    forms = [
        {"position_ids": positions},
        {"position_ids": positions, "use_cache": False},
        {"position_ids": positions, "attention_mask": torch.ones_like(positions)},
        {"seq_idx": (torch.arange(9) >= 5).int()[None]},
        {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 5, "max_length_k": 5},
    ]
    rows = [torch.tensor([[*range(first, first + 5), 20, 21, 22, 23]]) for first in (30, 40)]
    for form in forms:
        try:
            logits = [model(input_ids=ids, **form).logits[:, 5:] for ids in rows]
        except ValueError as error:
            assert "cannot keep packed sequences apart" in str(error)
        else:
            assert_near(*logits, 1e-4, str(form))


@pytest.mark.parametrize(("task", "name"), EVERY)
def test_it_equals_eager_or_is_refused_at_load(task, name, record_property):
    architecture = tiny(task, name)
    if architecture is None:
        assert name not in SAMPLES.get(task, "").split()
        pytest.skip("no general rule makes it tiny")
    models = {"eager": architecture("eager")}
    with contextlib.suppress(ValueError):
        models["sdpa"] = architecture("sdpa")
    expected = {attention: architecture.results(model) for attention, model in models.items()}
    gradients = None
    with contextlib.suppress(RuntimeError, AssertionError):  # unpatched, a few have none in evaluation mode
        gradients = architecture.gradients(models["eager"])
    for attention, model in models.items():
        report = bt.patch(model)
        assert_same_results(architecture.results(model), expected[attention])
    if gradients is not None and gradients.isfinite().all():
        assert_near(architecture.gradients(models["eager"]), gradients, 1e-3, "gradients")
    record_property("swapped", sorted({*report.swapped.values()}))

    try:
        models["brotensor"] = architecture("brotensor")
    except ValueError as error:
        assert 'cannot use attn_implementation="brotensor"' in str(error)
        assert name not in ACCEPTED and "brotensor" not in report.left.get("<attention>", "")
    else:
        peer = "sdpa" if name in EAGER_IS_ODD else "eager"
        assert_same_results(architecture.results(models["brotensor"]), expected[peer])
    if task != "ImageClassification":
        for model in models.values():
            assert_packed_sequences_stay_apart(model)


@pytest.mark.parametrize("name", ["olmo2", "ernie4_5", "inkling_text"])
def test_a_float64_model_that_keeps_some_operands_in_float32(name):
    architecture = tiny("CausalLM", name)
    model = architecture("eager").double()
    model.set_experts_implementation("eager")  # the default has no float64
    expected = architecture.results(model)["unpadded"]
    bt.patch(model)
    assert_near(architecture.results(model)["unpadded"], expected, 1e-4)
