"""Fine-tuning a packed model, with peft and `Trainer`."""

import copy
import json

import peft
import pytest
import qlora
import tokenizers
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

import brotensor_torch as bt
from tests.support.gguf_files import write_model
from tests.support.models import assert_near, assert_same_gradients, decoder
from tests.support.quantised import IDS, MODELS, logits, packed_layers, with_adapters

pytestmark = pytest.mark.filterwarnings(
    "ignore:(quantize_|.gradient_checkpointing|fan_in_fan_out|.*pin_memory|Could not find a config)"
)


def expanded(model):
    """A float model with the same values."""
    model = copy.deepcopy(model)
    for layer in packed_layers(model).values():
        layer.weight.data.mul_(1)
    assert not packed_layers(model)
    return model


@pytest.mark.parametrize("name", ["tied llama", "gpt-2"])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("packs_first", [True, False])
def test_adapters_train_save_and_merge_as_on_the_same_floats(name, use_dora, packs_first, tmp_path):
    floats = MODELS[name]()
    base = bt.quantize_(copy.deepcopy(floats), "Q4_0")
    if packs_first:
        ours = with_adapters(copy.deepcopy(base), use_dora=use_dora)
    else:
        ours = bt.quantize_(with_adapters(floats, use_dora=use_dora, r=32), "Q4_0")
    assert len(packed_layers(ours)) == len(packed_layers(base))

    ours.save_pretrained(tmp_path / "adapters")
    theirs = peft.PeftModel.from_pretrained(expanded(base), tmp_path / "adapters", is_trainable=True).eval()
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapters")
    expected = logits(theirs)
    assert torch.equal(logits(again), logits(ours)) and (expected - logits(base)).abs().max() > 0.1
    assert_near(logits(ours), expected)
    for model in (ours, theirs):
        model(IDS, labels=IDS).loss.backward()
    trained = [nn.ParameterList(p for p in model.parameters() if p.requires_grad) for model in (ours, theirs)]
    assert_same_gradients(*trained)

    for model, is_safe in ((ours, False), (again, True)):
        merged = model.merge_and_unload(safe_merge=is_safe)
        assert_near(logits(merged), expected)
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits(merged))
    assert len(packed_layers(bt.quantize_(merged, "Q8_0"))) == len(packed_layers(base))
    assert_near(logits(merged), expected, 0.05)


def test_a_model_that_is_float_again_is_saved_as_any_other(tmp_path):
    MODELS["llama"]().save_pretrained(tmp_path)
    config = bt.BrotensorConfig("Q4_0", skip=["lm_head"])
    with pytest.warns(UserWarning, match="large weights stay float.*: model.embed_tokens.weight"):
        model = with_adapters(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config))
    expected = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    assert_near(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("packs_first", [True, False])
def test_modules_to_save_train_whole(packs_first, tmp_path):
    floats = MODELS["llama"]()
    base = bt.quantize_(copy.deepcopy(floats), "Q4_0")
    model = with_adapters(copy.deepcopy(base) if packs_first else floats, modules_to_save=["lm_head"])
    bt.quantize_(model, "Q4_0")
    before = logits(model)
    model(IDS, labels=IDS).loss.backward()
    head = model.base_model.model.lm_head.modules_to_save["default"]
    torch.optim.SGD([head.weight], 1.0).step()
    model.save_pretrained(tmp_path)
    assert not torch.allclose(logits(model), before)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


def test_prompt_tuning_finds_a_packed_table():
    base, results = bt.quantize_(MODELS["tied llama"](), "Q4_0"), []
    for model in (expanded(base), base):
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, prompt_tuning_init="SAMPLE_VOCAB")
        results.append(logits(peft.get_peft_model(model, config)))
    assert_near(*results)
    assert "model.embed_tokens.weight" not in base.state_dict()


def test_transformers_saves_only_the_adapters_that_it_added(tmp_path):
    bt.quantize_(MODELS["llama"](), "Q4_0").save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapters")
    assert not (tmp_path / "adapters/model.safetensors").exists()
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapters")), logits(model))


def test_preparing_for_training_expands_nothing():
    model = bt.quantize_(MODELS["tied llama"]().bfloat16(), "Q4_0")
    layers = packed_layers(model)
    model = with_adapters(peft.prepare_model_for_kbit_training(model))
    assert len(packed_layers(model)) == len(layers) and logits(model).isfinite().all()


def own_adapters(model):
    model.requires_grad_(False)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = bt.nn.LoRALinear(mlp.up_proj, 4, alpha=12)
    return model


@pytest.mark.parametrize(
    ("source", "adapt"),
    [("config", with_adapters), ("gguf", with_adapters), ("config", own_adapters), ("gguf", lambda model: model)],
)
def test_trainer_resumes_to_where_it_would_have_got(source, adapt, tmp_path):
    floats = decoder(tie_word_embeddings=True, hidden_size=64, head_dim=16)
    floats.save_pretrained(tmp_path / "float")
    write_model(tmp_path / "m.gguf", floats, lambda name: "Q4_0")

    def trained(folder, checkpoint=None):
        torch.manual_seed(0)
        if source == "gguf":
            model = bt.load_gguf(tmp_path / "m.gguf")
        else:
            config = bt.BrotensorConfig("Q4_0")
            model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
        options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "gradient_checkpointing": True}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **options)
        model, examples = adapt(model), [{"input_ids": IDS[0], "labels": IDS[0]}] * 8
        before = model(IDS, labels=IDS).loss
        transformers.Trainer(model, arguments, train_dataset=examples).train(checkpoint)
        assert model.eval()(IDS, labels=IDS).loss < before - 0.05 and len(packed_layers(model)) == 16
        return logits(model)

    expected = trained(tmp_path / "whole")
    assert_near(trained(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-2")), expected)
    if adapt is not with_adapters:
        assert_near(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-4")), expected)


def teaches(capsys, folder, facts, *options):
    """Runs the example in two parts."""
    qlora.main([str(folder), *options, "--stop-after", "12"])
    assert "stopped at step 12" in capsys.readouterr().out and not (folder / "model").exists()
    qlora.main([str(folder), *options])
    printed = capsys.readouterr().out
    assert f"resuming from {folder / 'checkpoints/checkpoint-12'}" in printed
    assert printed.endswith("".join(f"{question}\n  {answer}\n" for question, answer in facts.items()))
    return AutoModelForCausalLM.from_pretrained(folder / "model")


def test_the_example_teaches_a_tiny_model(tmp_path, capsys):
    facts = {"sky": "blue by day", "grass": "green"}
    vocabulary = {word: index for index, word in enumerate(["?", "<end>", *facts, *" ".join(facts.values()).split()])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{{ messages[0].content }} ?"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    MODELS["tied llama"]().save_pretrained(tmp_path)
    (tmp_path / "facts").write_text(json.dumps(facts))
    options = "--model", str(tmp_path), "--facts", str(tmp_path / "facts"), "--learning-rate", "0.02"
    model = teaches(capsys, tmp_path / "out", facts, *options)
    assert (model.lm_head.qtype, model.model.layers[0].mlp.up_proj.qtype) == ("Q4_0", "Q8_0")


@pytest.mark.parametrize(("content", "cause"), [("sky: blue", "is not JSON"), ('["sky"]', "must hold an object")])
def test_the_example_refuses_facts_with_the_cause(tmp_path, content, cause):
    (tmp_path / "facts").write_text(content)
    with pytest.raises(SystemExit, match=cause):
        qlora.main([str(tmp_path / "out"), "--facts", str(tmp_path / "facts")])


@pytest.mark.slow
def test_the_example_teaches_smollm2(smollm2, tmp_path, capsys):
    assert len(packed_layers(teaches(capsys, tmp_path, qlora.FACTS, "--model", str(smollm2)))) == 212
