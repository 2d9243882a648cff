"""What we rely on in Hugging Face's libraries without their promise. A test here fails when a release moves it."""

import ast
import importlib
import pkgutil

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from brotensor_torch._build.layout import PACKAGE
from brotensor_torch.integrations import _architecture, _diffusers_quantizer, _private, _transformers_quantizer
from brotensor_torch.integrations._swap import SWAPS
from tests.support.models import decoder, unet

SOURCES = {
    path: ast.parse(path.read_bytes()) for name in ("integrations", "nn") for path in PACKAGE.glob(f"{name}/*.py")
}


def test_no_other_module_uses_a_private_name():
    model = peft.get_peft_model(decoder(), peft.LoraConfig(target_modules=["q_proj"]))
    owners = model, model.base_model.model, model.config, unet(), accelerate.cpu_offload(nn.Linear(1, 1), "cpu")
    private = {name for owner in owners for name in dir(owner) if name[0] == "_" != name[1]} - {*dir(nn.Module())}
    users = {
        path.name
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if (node.attr if isinstance(node, ast.Attribute) else isinstance(node, ast.Constant) and node.value) in private
    }
    assert users == {"_private.py"}


def test_the_attentions_name():
    model = decoder(attn_implementation="eager")
    assert _private.attention_name(model.config) == getattr(model.config, _private.ATTENTION_ATTRIBUTE) == "eager"
    assert _private.ATTENTION_ATTRIBUTE in _architecture.words_in(type(model.model.layers[0].self_attn))

    config = transformers.LlavaConfig(attn_implementation="eager")
    _private.set_attention_name(config, "sdpa")
    assert [_private.attention_name(each) for each in (config, config.text_config)] == ["sdpa", "eager"]


def test_what_a_class_declares():
    kinds = transformers.LlamaModel, transformers.GptOssModel, transformers.BloomModel
    declared = [(_private.takes_sdpa(kind), _private.takes_fused_attention(kind)) for kind in kinds]
    assert declared == [(True, True), (False, True), (False, False)]
    assert [_private.takes_flash(kind) for kind in kinds] == [True, True, False]
    assert _private.INITIALISER in vars(transformers.T5PreTrainedModel)


def test_the_parts_of_a_mask():
    masking = transformers.masking_utils
    name, ((window, causal),) = _private.mask_part(masking.sliding_window_causal_mask_function(3))
    assert name == "and_masks" and _private.mask_part(causal) == ("causal_mask_function", ())
    assert _private.mask_part(window) == ("sliding_window_overlay", (3,)) and _private.mask_part(print) is None


def test_an_assigned_loss():
    model = decoder()
    usual = model.loss_function
    assert _private.assigned_loss(model) is None
    model.loss_function = print
    assert _private.assigned_loss(model) is print
    _private.remove_assigned_loss(model)
    assert model.loss_function is usual


def test_loading_ignores_the_keys_that_it_is_told_to_and_marks_what_it_read(tmp_path):
    decoder().save_pretrained(tmp_path)
    state = {key: t.clone() for key, t in load_file(tmp_path / "model.safetensors").items()}
    save_file(state | {"ignored": torch.ones(1), "other": torch.ones(1)}, tmp_path / "model.safetensors")

    class Tolerant(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            _private.set_ignored_keys(self, {"^ignored$"})
            self.register_buffer("absent", torch.empty(1))

    model, report = Tolerant.from_pretrained(tmp_path, output_loading_info=True)
    assert _private.ignored_keys(model) == {"^ignored$"} and {*report["unexpected_keys"]} == {"other"}
    assert _private.was_loaded(model.lm_head.weight) and not _private.was_loaded(model.absent)


def test_adapters_that_transformers_added():
    model = decoder()
    assert not _private.has_peft_adapters(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert _private.has_peft_adapters(model)


def test_a_diffusers_models_configuration():
    _private.set_diffusers_config(model := unet(), {"only": 1})
    assert model.config == {"only": 1} and _private.ignored_keys(model) is None


def test_accelerates_hooks():
    layer = nn.Linear(1, 1)
    assert _private.forward_behind_hooks(layer) is None
    accelerate.cpu_offload(layer, "cpu")
    assert _private.forward_behind_hooks(layer).__func__ is nn.Linear.forward
    accelerate.hooks.remove_hook_from_module(layer)
    assert _private.forward_behind_hooks(layer) is None


@pytest.mark.parametrize("module", [_transformers_quantizer, _diffusers_quantizer], ids=["transformers", "diffusers"])
def test_each_method_of_a_quantiser_overrides_one_of_the_librarys(module):
    kind = module.BrotensorQuantizer
    methods = {name for name, member in vars(kind).items() if callable(member)}
    assert "_process_model_before_weight_loading" in methods and methods <= {*dir(kind.__base__)}


def test_the_hooks_that_record_outputs():
    model = decoder()
    model(torch.ones(1, 2, dtype=torch.long), output_hidden_states=True)
    hooks = model.model.layers[0]._forward_hooks.values()
    assert hooks and all(map(_private.is_output_recorder, hooks))


def test_each_module_that_we_wait_for_exists():
    calls = [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    awaited = [call.args[0] for call in calls if ast.unparse(call.func) == "after_import"]
    names = {name.value for name in awaited if isinstance(name, ast.Constant)}
    assert "peft.utils.other" in names
    for name in names:
        importlib.import_module(name)


def test_each_class_that_patch_lists_is_defined_under_that_name():
    found = {name: pkgutil.resolve_name(name) for name in SWAPS}
    assert found and [name for name, kind in found.items() if name != f"{kind.__module__}.{kind.__qualname__}"] == []
