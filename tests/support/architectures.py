"""A tiny random model of each of transformers' architectures that general rules can shrink."""

import copy
import functools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
VOCABULARY, LARGEST_MODEL = 300, 30_000_000

# A whole number in a configuration takes the size of the first pattern that its name ends with.
_SIZES = {
    r"vocab(_size)?(_per_layer_input|_base)?": VOCABULARY,
    r"kv_shared_layers": 0,
    r"^n_groups?|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    r"(key_value|kv|_key)_heads|experts_per_tok|moe_(top)?k|top_k_experts|coder_layers|^depth|o_groups": 2,
    r"(mamba_n(um)?_heads|rope_head_dim|rotary_dim|chunk_size|patch_size|index_topk)": 8,
    r"heads|n_head|^n(um)?_(hidden_)?layers?|(num|local|routed)_experts|expert_num": 4,
    r"window(_size)?|local_attention": 6,
    r"head_dim|d_kv|d_head|dim_head|kv_channels|state_size|d_state|size_per_layer_input": 16,
    r"(moe|expert|shared)_\w*(intermediate|hidden)_size|lora_rank|image_size": 32,
    r"intermediate_size(_mlp)?|_inner|d_?ff|ffn_(dim|hidden_size)|(hidden|mlp)_dim|feed_forward_size": 128,
    r"hidden_size|n_embd|d_model|^dim|emb(ed|edding)?_(dim|size)|embed_proj_dim|lru_width|d_ssm": 64,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
}
# What to try when those sizes contradict each other. None keeps the default.
_AMENDMENTS = [
    {},
    {r"(key_value|kv)_heads": 4},
    {r"(key_value|kv)_heads": 4, r"^head_dim": 8},
    {r"^num_heads": 8},
    {r"(key_value|kv)_heads": 4, r"^head_dim": None, r"d_ssm": 128, r"mamba_d_head": 16},
    {r"^n(um)?_(hidden_)?layers?": None},
    {r"head_dim": None},
    {r"image_size|patch_size|embed_dim|hidden_(size|dim)|^num_heads": None},
]
# What a default configuration lacks, or those rules get wrong.
_OWN_SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "resnet": {"hidden_act": "silu"},  # of its many ReLUs, one lies within a rounding of the kink
    "xmod": {"default_language": "en_XX"},
}


def _size(name, amendment):
    rules = [*amendment.items(), *_SIZES.items()]
    return next((size for pattern, size in rules if re.search(f"({pattern})$", name)), None)


def _smaller(config, amendment):
    settings, changes = config.to_dict(), {}
    depth = settings.get("num_hidden_layers")
    for name, value in settings.items():
        size = _size(name, amendment)
        if isinstance(value, dict) and isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            changes[name] = _smaller(part, amendment) | ({"model_type": part.model_type} if part.model_type else {})
        elif re.search(r"token_(id|index)$", name) and isinstance(value, int | list):
            if max(value if isinstance(value, list) else [value]) >= VOCABULARY:
                changes[name] = 0 if name == "pad_token_id" else VOCABULARY - 1 - len(changes) % 20
        elif size is not None and (
            type(value) is int or (value is None and re.search("kv|key_value|^head_dim|experts", name))
        ):
            changes[name] = size
        elif isinstance(value, list) and len(value) == depth and _size("num_hidden_layers", amendment):
            kinds = [kind for i, kind in enumerate(value) if value.index(kind) == i]
            changes[name] = [kinds[i % len(kinds)] for i in range(4)]
    return changes


class Architecture:
    """Calling it builds the model, always with the same weights."""

    def __init__(self, task, name, amendment):
        kind = transformers.CONFIG_MAPPING[name]
        self.task, self.config = task, kind(**_smaller(kind(), amendment) | _OWN_SETTINGS.get(name, {}))
        if task == "CausalLM" and hasattr(self.config, "is_decoder"):
            self.config.is_decoder = True
        with torch.device("meta"):
            assert sum(t.numel() for t in self._new("eager").state_dict().values()) < LARGEST_MODEL, "it stays large"
        torch.manual_seed(0)
        self.eager = self._new("eager")
        for weight in self.eager.parameters():
            if weight.is_floating_point() and weight.dim() > 1:  # large enough for scores to differ
                inputs = weight[0].numel() if weight.dim() > 3 else weight.shape[-1]
                weight.detach().normal_(std=max(inputs, 16) ** -0.5)
        self.expected = self.results(self.eager)
        assert all(result.isfinite().all() and result.std() > 0 for result in self.expected.values())

    def _new(self, attention):
        auto = getattr(transformers, f"AutoModelFor{self.task}")
        return auto.from_config(copy.deepcopy(self.config), attn_implementation=attention, dtype=torch.float32).eval()

    def __call__(self, attention):
        torch.manual_seed(0)
        model = self._new(attention)
        model.load_state_dict(self.eager.state_dict())
        return model

    def gradients(self, model):
        """Of all its parameters, in one vector."""
        torch.manual_seed(1)
        if self.task == "ImageClassification":
            inputs = {"pixel_values": self._pixels()}
        else:
            inputs = {"input_ids": (ids := torch.randint(5, 250, (2, 12)))}
            inputs |= {"decoder_input_ids": ids[:, 4:]} if self._is_pair else {}
            inputs |= {"use_cache": False} if self.task == "CausalLM" else {}
        weights = [t for t in model.parameters() if t.requires_grad]
        found = torch.autograd.grad(model(**inputs).logits.sin().sum(), weights, materialize_grads=True)
        return torch.cat([t.flatten() for t in found])

    @property
    def _is_pair(self):
        return self.task in ("Seq2SeqLM", "ImageTextToText") and self.config.is_encoder_decoder

    def _pixels(self):
        side = getattr(getattr(self.config, "vision_config", self.config), "image_size", 64)
        return torch.randn(2, 3, *((side, side) if isinstance(side, int) else side))

    @torch.no_grad()
    def results(self, model):
        """Logits with no mask, with padding, and through a cache."""
        torch.manual_seed(1)
        if self.task == "ImageClassification":
            return {"image": model(pixel_values=self._pixels()).logits}
        ids, mask = torch.randint(5, 250, (2, 12)), torch.tensor([[1] * 12, [0] * 5 + [1] * 7])
        is_pair = self._is_pair
        run = functools.partial(model, input_ids=ids, **{"decoder_input_ids": ids[:, 4:]} if is_pair else {})
        padded = run(attention_mask=mask).logits
        found = {"unpadded": run().logits, "padded": padded if is_pair else padded[mask.bool()]}
        if self.task != "MaskedLM" and (model is self.eager or "cached" in self.expected):
            options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0, "eos_token_id": None}
            options |= {"output_logits": True, "return_dict_in_generate": True, "forced_eos_token_id": None}
            options |= {"decoder_start_token_id": 1} if is_pair else {}
            try:
                found["cached"] = torch.stack(model.generate(input_ids=ids, attention_mask=mask, **options).logits)
            except Exception:
                if model is not self.eager:
                    raise
        return found


def tiny(task, name):
    """The architecture at the first sizes that run with eager attention, or None."""
    for amendment in _AMENDMENTS:
        try:
            return Architecture(task, name, amendment)
        except Exception:
            continue
    return None
