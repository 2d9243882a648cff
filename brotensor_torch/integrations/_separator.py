"""Keeps packed sequences apart in every layer of a transformers model, or refuses the call.

A hook in front of the model reads where sequences start, and takes the first way that holds for the call:

1. If all attention layers are ours, it hands them each token's sequence number, as it does Qwen3.5's delta layers.
2. transformers builds masks that keep them apart, if it is given positions with no padding mask and no cache.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import assert_async, eval_frame
from . import _architecture, _private
from ._attention import SharedMasks
from ._attention_layers import runs_our_attention
from ._calls import has_values, is_exporting_to_onnx
from ._mixers import is_delta_layer
from ._packing import numbers_from_positions, offsets_from_numbers, sequence_numbers
from ._swap import runs_swap

_ATTRIBUTE = "_sequence_separator"
_PAD = "pad the sequences into a batch instead"


def _text_positions(positions: Any, batch: int, length: int) -> Tensor | None:
    if not isinstance(positions, Tensor):
        return None
    # Of four rows of positions, the first is the text's. Three rows are an image's, which do not rise.
    positions = positions[0] if positions.dim() == 3 and len(positions) == 4 else positions
    fits = positions.dim() == 2 and positions.shape[0] in (1, batch) and positions.shape[1] == length
    return positions.expand(batch, length) if fits else None


class _Call:
    """A model's arguments, as they bear on packing."""

    def __init__(self, given: dict[str, Any], tokens: Tensor, cache: Any) -> None:
        self.given, self.cache, self.on_cpu = given, cache, tokens.device.type == "cpu"
        batch, length = tokens.shape[0], tokens.shape[1]
        mask = given.get("attention_mask")
        is_padding = isinstance(mask, Tensor) and mask.dim() == 2
        self.padding: Any = mask if is_padding else None
        self.has_own_masks = mask is not None and not is_padding
        self.positions = _text_positions(given.get("position_ids"), batch, length)
        self.numbers = sequence_numbers(given, batch, length)
        self.is_marked = self.numbers is not None
        # With a cache and masks of the caller's, as in static generation, padding cannot be told from a restart.
        if self.numbers is None and self.positions is not None and not (self.has_own_masks and cache is not None):
            self.numbers = numbers_from_positions(self.positions, self._real_tokens(self.positions))

    def _real_tokens(self, positions: Tensor) -> Tensor | None:
        if self.padding is None:
            return None
        length, width = positions.shape[1], self.padding.shape[1]
        past = width - length if self.cache is None else self.cache.get_seq_length()
        places = (torch.arange(length, device=self.padding.device) + past).clamp(0, width - 1)
        return self.padding[:, places].to(positions.device) != 0


class Separator:
    """The hooks of one model, and what its code allows. Pickles of patched models name this class.

    Attributes:
        parameters: the names of the positional parameters of its forward.
        stack: the name of the model inside it that holds the layers, which is "" for itself.
        obstacle: why no call can keep sequences apart, or None.
        has_recurrence: its tokens also meet outside attention.
        passes_keywords: a keyword argument reaches every attention function.
        masks_follow_positions: transformers is given the positions whenever it builds a mask.
        wants_four_rows: for that it needs a row of the text's positions, before the three axes of an image's.
    """

    def __init__(self, model: Any) -> None:
        models = _architecture.text_models(model)
        self.parameters, self.stack = _architecture.parameter_names(model), list(models)[-1]
        stack, outer = models[self.stack], [each for name, each in models.items() if name != self.stack]
        self.obstacle = None
        if getattr(model.config, "is_encoder_decoder", False) or any(stack not in each.modules() for each in outer):
            self.obstacle = "it has several stacks of layers"
        self.has_recurrence = _architecture.mixes_outside_attention(stack)

        outer_requests = [keywords for each in outer for keywords in _architecture.mask_requests(each)]
        requests = outer_requests + _architecture.mask_requests(stack)
        forwards = [type(each).forward for each in models.values()]
        passes_positions = all(_architecture.passes_on(forward, "position_ids") for forward in forwards)
        self.masks_follow_positions = passes_positions and bool(requests)
        self.masks_follow_positions &= all("position_ids" in keywords for keywords in requests)
        self.wants_four_rows = _architecture.wants_four_rows_of_positions(stack)
        self.passes_keywords = (
            passes_positions
            and not outer_requests  # the stack would take their masks for the caller's
            and all(_architecture.passes_on(forward, "seq_idx") for forward in forwards)
            and _architecture.keywords_reach_attention(stack)
        )
        self.handles = [
            model.register_forward_pre_hook(self.before, with_kwargs=True),
            model.register_forward_hook(self.after, with_kwargs=True),
        ]

    def before(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs if args else kwargs
        cache: Any = given.get("cache")
        cache = given.get("past_key_values") if cache is None else cache
        if getattr(cache, "_holds_packed_sequences", False) and cache.get_seq_length() > 0:
            raise ValueError(self._refusal(model, f"the cache holds several in a row, and cannot be continued; {_PAD}"))
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.shape[1] < 2 or is_exporting_to_onnx():
            return None
        if cache is not None and ("Paged" in type(cache).__name__ or not hasattr(cache, "get_seq_length")):
            return None  # continuous batching keeps its sequences apart itself

        changes = self._changes(model, _Call(given, tokens, cache))
        by_position = self.parameters[: len(args)]
        args = (*(changes.get(name, given[name]) for name in by_position), *args[len(by_position) :])
        return args, kwargs | {name: value for name, value in changes.items() if name not in by_position}

    def after(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        """A token that continued this cache would see all of its sequences."""
        numbers = kwargs.get("seq_idx")
        if numbers is None or "shared_masks" not in kwargs or not has_values(numbers):
            return
        if isinstance(output, dict | tuple):
            for value in output.values() if isinstance(output, dict) else output:
                if hasattr(value, "get_seq_length") and numbers.diff().any():
                    value._holds_packed_sequences = True

    def _refusal(self, model: Any, cause: str) -> str:
        return f"brotensor: {type(model).__name__} cannot keep packed sequences apart: {cause}"

    def _changes(self, model: Any, call: _Call) -> dict[str, Any]:
        """The arguments to set."""
        stack = model.get_submodule(self.stack)
        starts = None if call.numbers is None else call.numbers.diff() != 0
        if starts is None or (has_values(starts) and not starts.any()):
            wants_sharing = call.is_marked or _private.attention_name(stack.config) == "eager"
            return self._for_our_layers(call, None) if wants_sharing and self._is_all_ours(stack, call) else {}

        if call.has_own_masks and not self.has_recurrence:  # they say which tokens attention may mix
            return self._for_our_layers(call, None) if call.is_marked and self._is_all_ours(stack, call) else {}

        changes: dict[str, Any] = {}
        cause = self._call_obstacle(stack, call)
        if cause is None and (call.has_own_masks or self._is_all_ours(stack, call)):
            return self._for_our_layers(call, call.numbers)
        if cause is None:
            cause, changes = self._through_masks(stack, call, starts)
        if cause is None:
            return changes | (self._for_our_layers(call, call.numbers) if self.has_recurrence else {})
        if has_values(starts):
            raise ValueError(self._refusal(model, cause))
        assert_async(~starts.any(), self._refusal(model, cause))
        return {}

    def _call_obstacle(self, stack: Any, call: _Call) -> str | None:
        if self.obstacle:
            return f"{self.obstacle}; {_PAD}"
        if call.given.get("encoder_hidden_states") is not None:
            return f"each would see all of encoder_hidden_states; {_PAD}"
        if call.cache is not None:
            return f"it was given a cache, which holds one sequence in a row; {_PAD}"
        if not self.has_recurrence:
            return None
        recurrent = [layer for layer in stack.modules() if is_delta_layer(layer)]
        if recurrent and self.passes_keywords and all(runs_swap(layer) for layer in recurrent):
            return None
        if recurrent:
            return f"its delta layers are not all on our ops; patch the whole model, or {_PAD}"
        return f"its tokens also meet outside attention, where no mask reaches; {_PAD}"

    def _is_all_ours(self, stack: Any, call: _Call) -> bool:
        return self.passes_keywords and not self.obstacle and runs_our_attention(stack, call.on_cpu)

    def _for_our_layers(self, call: _Call, numbers: Tensor | None) -> dict[str, Any]:
        if self.stack:  # the stack's own hook adds these, which an image encoder beside it must not see
            return {}
        changes: dict[str, Any] = {"shared_masks": SharedMasks(only_hide=not call.has_own_masks)}
        if numbers is None:
            return changes
        changes["seq_idx"] = numbers
        # With these, a layer needs no dense mask.
        if call.given.get("cu_seq_lens_q") is None and has_values(numbers) and (numbers.diff() >= 0).all():
            offsets = offsets_from_numbers(numbers)
            longest = int(offsets.diff().max())
            changes |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets)
            changes |= dict.fromkeys(["max_length_q", "max_length_k"], longest)
        return changes

    def _through_masks(self, stack: Any, call: _Call, starts: Tensor) -> tuple[str | None, dict[str, Any]]:
        """Why transformers' own masks will not do, or else the arguments with which they will."""
        name, use_cache = _private.attention_name(stack.config), call.given.get("use_cache")
        if "flash" in name:  # these take no mask, and read the offsets, or the positions of a single row
            has_offsets = call.given.get("cu_seq_lens_q") is not None and self.passes_keywords
            if call.padding is None and has_offsets:
                return None, {}
            if len(starts) > 1:
                return f"{name} needs cu_seq_lens_q and cu_seq_lens_k for several rows, with no attention_mask", {}
        if not self.masks_follow_positions:
            return f"its {name} attention is not told where they start; {_PAD}", {}
        if call.positions is None:
            return f"its {name} attention needs position_ids that restart with each sequence", {}

        changes: dict[str, Any] = {}
        if "use_cache" in self.parameters and use_cache is None and getattr(stack.config, "use_cache", False):
            changes["use_cache"] = False
        if call.padding is not None:
            changes["attention_mask"] = None
        plain = f"its {name} attention needs use_cache=False and no attention_mask"
        # transformers then starts a sequence at any position that is not the next, a gap too.
        breaks = call.positions.diff() != 1
        if use_cache or (changes and not has_values(starts)):
            return plain, {}
        if not has_values(starts):
            assert_async((breaks | ~starts).all(), self._refusal(stack, "position_ids must restart with each"))
        elif (starts & ~breaks).any():
            return f"its {name} attention needs position_ids that restart with each sequence", {}
        elif (changes and (breaks & ~starts).any()) or (call.padding is not None and not call.padding.all()):
            return plain, {}
        if self.wants_four_rows and not self.stack:
            changes["position_ids"] = call.given["position_ids"].expand(4, len(starts), -1)
        return None, changes


# torch.compile would make the outermost model's hooks graphs of their own. They run eagerly instead, and see values.
_EAGERLY = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
for _hook in (Separator.before, Separator.after):
    eval_frame.set_code_exec_strategy(_hook.__code__, _EAGERLY)


def has_separator(model: Any) -> bool:
    return _ATTRIBUTE in vars(model)


def remove_separator(model: Any) -> None:
    if separator := vars(model).pop(_ATTRIBUTE, None):
        for handle in separator.handles:
            handle.remove()


def add_separator(model: Any) -> None:
    """To a transformers model, if it takes tokens."""
    remove_separator(model)
    if "input_ids" in _architecture.parameter_names(model):
        vars(model)[_ATTRIBUTE] = Separator(model)
