"""`patch(model, fused_loss=True)`, peft's LoRA layers, and whole runs of training."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import brotensor_torch as bt
from tests.support.models import (
    assert_near,
    assert_same_gradients,
    checkpointed,
    decoder,
    graph_breaks,
    ops_of,
    patched,
)

IDS = torch.randint(1, 120, (3, 12), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(12) < torch.tensor([[0], [5], [9]]), -100)
FUSED = "brotensor::linear_softmax_xent"


def fusing(model):
    bt.patch(ours := copy.deepcopy(model), fused_loss=True)
    return ours


def assert_same_step(ours, theirs, **arguments):
    arguments = {"input_ids": IDS, "labels": LABELS} | arguments
    mine, other = (model.train()(**arguments) for model in (ours, theirs))
    assert mine.logits is None and FUSED in ops_of(lambda: ours(**arguments))
    assert_near(mine.loss, other.loss)
    for each in (mine, other):
        each.loss.backward()
    assert_same_gradients(ours, theirs)


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options)
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.25}),
        ("phi", {}),  # whose head has a bias
        ("gpt2", dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)),
        ("mixtral", {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
def test_the_loss_and_the_gradients_are_the_same(kind, options):
    theirs = decoder(kind, **options)
    assert_same_step(fusing(theirs), theirs)


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": LABELS.flip(1)},
        {"ignore_index": int(IDS[0, 3]), "labels": IDS},
    ],
)
def test_the_losss_arguments(arguments):
    theirs = decoder()
    assert_same_step(fusing(theirs), theirs, **arguments)


def test_logits_are_given_in_evaluation_without_labels_and_under_a_hook():
    ours, expected = fusing(theirs := decoder()), theirs(IDS, labels=LABELS)
    assert_near(ours(IDS, labels=LABELS).logits, expected.logits)
    assert_near(ours.train()(IDS).logits, expected.logits)
    assert len(ours(IDS, labels=LABELS, use_cache=False, return_dict=False)) == 1
    assert pickle.loads(pickle.dumps(ours))(IDS, labels=LABELS).logits is None
    with ours.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 0):
        assert_near(ours(IDS, labels=LABELS).loss, torch.tensor(120.0).log())
    bt.patch(ours)
    assert_near(ours(IDS, labels=LABELS).logits, expected.logits)


def _own_adapter(model):
    model.lm_head = bt.nn.LoRALinear(model.lm_head, 2)
    nn.init.normal_(model.lm_head.up)
    return model


HEADS = {
    "frozen": adapted,
    "packed": lambda model: adapted(bt.quantize_(model, "Q8_0")),
    "with LoRA": lambda model: adapted(model, target_modules=["lm_head", "v_proj"]),
    "saved as a module": lambda model: adapted(model, modules_to_save=["lm_head"]),
    "with our LoRA": _own_adapter,
}


@pytest.mark.parametrize("head", HEADS)
def test_heads(head):
    theirs = HEADS[head](decoder())
    assert_same_step(fusing(theirs), theirs)


def test_it_is_checkpointed_compiled_and_autocast():
    theirs = decoder().train()
    checkpointed(ours := fusing(theirs))
    assert_same_step(ours, theirs)
    breaks, found = graph_breaks(fusing(theirs), IDS, labels=LABELS, use_cache=False)
    assert breaks == 0 and found.logits is None
    assert_near(found.loss, expected := theirs(IDS, labels=LABELS).loss)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(ours(IDS, labels=LABELS).loss, expected, 0.02)


def test_what_we_do_not_recognise_is_refused_and_changes_nothing():
    own_loss, own_head = decoder(), decoder()
    own_loss.loss_function, own_head.lm_head = nn.functional.cross_entropy, nn.Sequential(own_head.lm_head)
    causes = {
        "it holds no causal language model": decoder().model,
        "it has a loss_function of its own": own_loss,
        "its head, a Sequential, is not a plain linear layer": own_head,
        "it does more with its logits": decoder("bart", d_model=16, decoder_ffn_dim=8, decoder_layers=1),
    }
    for cause, model in causes.items():
        with pytest.raises(ValueError, match=f"brotensor::patch: fused_loss cannot be given to this .*: {cause}"):
            bt.patch(model, fused_loss=True)
        assert not any(hasattr(module, "_unpatched_forward") for module in model.modules())


@pytest.mark.parametrize("qtype", [None, "Q4_0", "int8"])
def test_pefts_lora_layers_take_lora_linear(qtype):
    theirs = adapted(bt.quantize_(decoder(), qtype) if qtype else decoder(), lora_alpha=20).train()
    ours = patched(theirs)
    assert "brotensor::lora_linear" in ops_of(lambda: ours(IDS))
    for model in (ours, theirs):
        model(IDS, labels=LABELS).loss.backward()
    assert_same_gradients(ours, theirs)
    with ours.disable_adapter(), theirs.disable_adapter():
        assert_near(ours(IDS).logits, theirs(IDS).logits)
    assert_near(ours.merge_and_unload()(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"lora_dropout": 0.5}, {"lora_bias": True, "init_lora_weights": True}]
)
@pytest.mark.filterwarnings("ignore")
def test_other_adapters_run_pefts_code(options):
    theirs = adapted(decoder(), **options).train()
    ours = patched(theirs)
    assert "brotensor::lora_linear" not in ops_of(lambda: ours(IDS))
    assert_near(*((torch.manual_seed(0), model(IDS).logits)[1] for model in (ours, theirs)))


def test_the_gradients_of_each_sample_equal_a_loops():
    ours = patched(decoder())

    def loss(weights, row):
        return torch.func.functional_call(ours, weights, row[None], {"labels": row[None], "use_cache": False}).loss

    weights = dict(ours.named_parameters())
    found = torch.vmap(torch.func.grad(loss), (None, 0))({name: t.detach() for name, t in weights.items()}, IDS)
    for i, row in enumerate(IDS):
        expected = torch.autograd.grad(loss(weights, row), [*weights.values()])
        assert_near(
            torch.cat([found[name][i].flatten() for name in weights]), torch.cat([t.flatten() for t in expected]), 1e-4
        )


def _tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(120)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


def _trainer(kind, model, folder):
    import datasets
    import trl

    generator = torch.Generator().manual_seed(0)

    def tokens():
        return torch.randint(
            3, 120, (int(torch.randint(2, 12, (), generator=generator)),), generator=generator
        ).tolist()

    def text():
        return " ".join(["", *map(str, tokens()), ""])

    settings = {
        "output_dir": folder,
        "max_steps": 20,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
    }
    settings |= {
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
    }
    settings |= {"save_strategy": "no"}
    if kind == "Trainer":
        rows = [
            {"input_ids": (ids := tokens() + tokens()), "labels": [-100] * (i % 3) + ids[i % 3 :]} for i in range(24)
        ]
        collate = transformers.DataCollatorForSeq2Seq(_tokenizer())
        return transformers.Trainer(model, transformers.TrainingArguments(**settings), collate, rows)
    columns = ("prompt", "completion") if kind == "SFT" else ("prompt", "chosen", "rejected")
    data = datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(24)])
    given = {"train_dataset": data, "processing_class": _tokenizer()}
    if kind == "SFT":
        return trl.SFTTrainer(model, trl.SFTConfig(**settings), **given)
    return trl.DPOTrainer(model, copy.deepcopy(model), trl.DPOConfig(**settings), **given)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["Trainer", "SFT", "DPO"])
def test_twenty_steps_give_the_unpatched_losses(kind, tmp_path):
    theirs = decoder()
    losses = []
    for model in (fusing(theirs) if kind == "Trainer" else patched(theirs), theirs):
        (trainer := _trainer(kind, model, tmp_path)).train()
        losses.append(torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
    assert len(losses[0]) == 20 and losses[0][-4:].mean() < losses[0][:4].mean()
    assert_near(*losses, 1e-3)
