"""Random calls of an op, drawn from its schema and its samples, and what must hold for each.

A call is a typical sample with its sizes, layouts and options varied, and then perhaps one argument spoiled. Whether
that makes it invalid is not known in advance, so the rule is the same for all: it equals the reference, or it is
refused in our words with nothing written.
"""

import enum
import functools
import math
import random
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from brotensor_torch._runtime.fallback import empty_with_strides
from brotensor_torch._runtime.library import defaults_of
from brotensor_torch._runtime.reference import reference_of
from brotensor_torch._testing.compare import Expected, describe, results, same_bits, typical
from brotensor_torch._testing.entry import SMALL_EDGES, Make, map_tensors, tensors_in
from brotensor_torch._testing.layouts import LAYOUTS
from brotensor_torch._testing.table import table

HUGE = (2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**62, 2**63 - 1)
WRONG_INTEGERS = (-1, -2, 0, *HUGE, *(-n for n in HUGE), -(2**63))
OTHER_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64)
OTHER_DTYPES += (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn)


# A NaN parameter means to these what it does in torch's arithmetic and comparisons. All others refuse it.
SPREAD_NAN = {"elu", "leaky_relu", "scale", "scale_", "clamp", "clamp_", "axpby", "threshold_u8", "rows_count_above"}
SPREAD_NAN |= {"_activation_backward", "_elementwise_backward", "_modulate_backward"}


# These take what their forward worked out from the other arguments, so no one of those can change alone. Their valid
# calls are varied through the public ops' gradients.
TAKE_RESULTS = {"_attention_backward", "_max_pool2d_backward", "_xent_backward"}


class Outcome(enum.Enum):
    COMPARED = "it equals the reference"
    REFUSED = "it was refused in our words"
    UNCHECKED = "it was not made, or has no reference"


@dataclass
class Call:
    sample: dict
    dtype: torch.dtype
    spoiled: str = ""  # which argument, and how
    must_be_refused: bool = False

    def __str__(self):
        return f"{self.spoiled or 'varied'}: {describe(self.sample)}"


def _resized(t, axis, size):
    """By repeating its values, so that what held of each still does."""
    if t.shape[axis] == 0:
        return t.new_zeros(*t.shape[:axis], size, *t.shape[axis + 1 :])
    return t.index_select(axis, torch.arange(size) % t.shape[axis])


def _vary_a_size(draw, sample):
    if not (sizes := sizes_in(sample)):
        return sample
    return with_size(
        sample, draw.choice(sizes), draw.choice(SMALL_EDGES if draw.random() < 0.4 else (1, 2, 3, 4, 5, 6))
    )


def sizes_in(sample):
    return sorted({size for t in tensors_in(sample) for size in t.shape})


def with_size(sample, old, new):
    """Dimensions of one size probably mean the same thing."""

    def resize(t):
        for axis in (axis for axis, size in enumerate(t.shape) if size == old):
            t = _resized(t, axis, new)
        return t

    return map_tensors(resize, sample)


def _vary_an_option(draw, argument, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int) and "ScalarType" not in str(argument.real_type):
        return value + draw.choice((-2, -1, 1, 2, 3))
    if isinstance(value, list) and value and isinstance(value[0], int):
        return [n + draw.choice((-1, 0, 0, 1, 2)) for n in value]
    return None if str(argument.type).startswith("Optional") else value


def _spoil_tensor(draw, t):
    """The new tensor, how it was made, and whether no op could accept that."""
    how = draw.choice(["rank", "rank", "size", "size", "dtype", "dtype", "device", "value", "value", "none"])
    axis = draw.randrange(t.dim()) if t.dim() else None
    if how == "rank":
        fewer = t.dim() and t.numel() and draw.random() < 0.6
        return (
            (t.select(axis, 0) if draw.random() < 0.7 else t.flatten()[0]) if fewer else t.unsqueeze(axis or 0),
            how,
            False,
        )
    if how == "size" and axis is not None:
        return _resized(t, axis, draw.choice((0, 1, t.shape[axis] + 1, abs(t.shape[axis] - 1)))), how, False
    if how == "device":
        return t.to("meta"), how, False
    if how == "none":
        return None, how, False
    if how == "value" and t.numel() and t.dtype in (torch.int32, torch.int64):
        limit, t = torch.iinfo(t.dtype), t.clone(memory_format=torch.contiguous_format)
        wrong = draw.choice((int(t.max()) + 1, int(t.max()) + 1000, *WRONG_INTEGERS))
        t.view(-1)[draw.randrange(t.numel())] = min(max(wrong, limit.min), limit.max)
        return t, f"value {wrong}", False
    dtype = draw.choice(OTHER_DTYPES)
    return t.to(dtype), f"dtype {dtype}", False


def _spoil(draw, argument, value):
    kind = str(argument.real_type)
    if isinstance(value, Tensor):
        return _spoil_tensor(draw, value)
    if "Tensor" in kind and isinstance(value, list) and value:
        place = draw.randrange(len(value))
        t, how, certain = _spoil_tensor(draw, torch.ones(3) if value[place] is None else value[place])
        return value[:place] + [t] * (t is not None) + value[place + 1 :], f"{how} of entry {place}", certain
    if "Tensor" in kind:
        t = torch.ones([draw.randint(1, 3) for _ in range(draw.randint(0, 4))])
        return [t] if "List" in kind else t, "a tensor", False
    if "ScalarType" in kind:
        return (dtype := draw.choice(OTHER_DTYPES)), str(dtype), False
    if "List" in kind:
        value = list(value) if isinstance(value, (list, tuple)) else [value] * (argument.N or 1)
        if not value or value[0] is None or draw.random() < 0.3:
            return draw.choice(([], [1] * (len(value) + 1), value[:-1])), "length", False
        value[draw.randrange(len(value))] = draw.choice(WRONG_INTEGERS)
        return value, "entry", False
    if "str" in kind:
        return draw.choice(("", "None", "relu ", "é\n%s")), "name", True
    if "float" in kind or kind == "number":
        wrong = draw.choice((math.nan, math.nan, -1.5, 0.0))
        return wrong, "number", math.isnan(wrong) and kind != "number"
    if "int" in kind.lower():
        return draw.choice(WRONG_INTEGERS), "integer", False
    return not value, "flag", False


@functools.lru_cache(4)
def _typical(name, dtype):
    return list(typical(table()[name], Make(dtype)))


def draw_call(entry, seed, on_gpu, spoil):
    draw, arguments = random.Random(f"{entry.name} {seed} {spoil}"), entry.op._schema.arguments
    dtype = draw.choice(entry.dtypes(on_gpu))
    sample = _copy(draw.choice(_typical(entry.name, dtype)))
    sample = {a.name: a.default_value for a in arguments if a.has_default_value()} | sample
    if not spoil and entry.name not in TAKE_RESULTS:
        sample = map_tensors(lambda t: t.masked_fill(t != t, 0), sample)  # what hid a NaN may change
        for _ in range(draw.randint(0, 2)):
            sample = _vary_a_size(draw, sample)
        for argument in draw.sample(arguments, draw.randint(0, min(2, len(arguments)))):
            sample[argument.name] = _vary_an_option(draw, argument, sample[argument.name])
    call = Call(sample, dtype)
    if spoil:
        argument = draw.choice(arguments)
        sample[argument.name], how, call.must_be_refused = _spoil(draw, argument, sample[argument.name])
        call.must_be_refused &= how != "number" or entry.function_name not in SPREAD_NAN
        call.spoiled = f"{argument.name} ({how})"
    for name in sample:
        layout = draw.choice([torch.clone, *(LAYOUTS[:-1] if name in entry.written else LAYOUTS)])
        if not spoil:
            sample[name] = map_tensors(layout, sample[name])
    return call


def _copy(sample):
    return map_tensors(torch.clone, sample)


def _promised(entry, sample):
    """The fake kernel's results, or None if it refuses: it knows all but the tensors' values."""
    try:
        return results(entry, entry.op, map_tensors(empty_with_strides, sample))
    except RuntimeError:
        return None


def _is_at_a_kink(sample):
    """Whether float32 cannot tell on which side of 0, or of the clamp, a value of `filtered_lrelu` lies."""
    x, filters, bias = (None if sample[name] is None else sample[name].double() for name in ("x", "fu", "bias"))
    x, up = x if bias is None else x + bias[:, None, None], sample["up"]
    options = (up,), (1,), sample["padding"], sample["flip_filter"], up**2
    fine = reference_of("upfirdn2d")(x, filters, *options)
    # A sum of a few taps is off by a few roundings of the sum of their sizes. The padding's zeros are exact.
    sizes = reference_of("upfirdn2d")(x.abs(), None if filters is None else filters.abs(), *options)
    margin, clamp = 4 * torch.finfo(torch.float32).eps * sizes, math.inf if sample["clamp"] is None else sample["clamp"]
    activated = torch.where(fine < 0, fine * sample["slope"], fine) * sample["gain"]
    at_zero, at_clamp = fine.abs() < margin, (activated.abs() - clamp).abs() < margin * abs(sample["gain"])
    return bool((at_zero | at_clamp).any())


def _has_a_reference(entry, sample, returned):
    """Float64 is no judge of a float64 tensor that was computed from narrower ones, nor of a very large angle.

    Nor is it of a derivative at a kink. A reference would also pad a signal by a huge dilation.
    """
    tensors = [t for t in tensors_in([sample, returned]) if t.is_floating_point()]
    if entry.family == "optim":
        tensors = [t for t in tensors if t.dim()]  # the settings may be float64 beside any dtype
    dtypes = {t.dtype for t in tensors}
    if "filtered_lrelu" in entry.name and _is_at_a_kink(defaults_of(entry.op) | sample):
        return False
    far = entry.name == "rope" and sample.get("offset") is not None and (sample["offset"].double().abs() > 1e7).any()
    far |= "causal_conv1d" in entry.name and sample.get("dilation", 1) > 1e6
    return not far and (torch.float64 not in dtypes or len(dtypes) == 1)


def _is_too_large(call, error):
    """A huge size is valid, so it fails where torch allocates, in torch's words."""
    values = [n for value in call.sample.values() for n in (value if isinstance(value, list) else [value])]
    is_huge = any(isinstance(n, int) and n >= min(HUGE) for n in values)
    return is_huge and re.search("can't allocate memory|Storage size calculation overflowed", str(error))


def check_call(entry, call, on_gpu):
    trial, tensors = _copy(call.sample), tensors_in(call.sample)
    promised = _promised(entry, trial)
    if 10**6 < max((t.numel() for t in promised or ()), default=0) < 2**38:
        return Outcome.UNCHECKED  # it would fit in some machine's memory, and take too long to check
    try:
        returned = entry.op(**trial)
    except RuntimeError as error:
        is_ours = re.match(r"brotensor::\w+: \w+ ", str(error))
        assert is_ours or _is_too_large(call, error), f"{call}: refused in other words than ours: {error}"
        if on_gpu and promised is not None:
            return Outcome.REFUSED  # a GPU kernel skips a bad index, does the rest, and reports it late
        for ours, before in zip(tensors_in(trial), tensors, strict=True):
            assert ours.is_meta or same_bits(ours, before), f"{call}: refused, but written"
        return Outcome.REFUSED
    assert not call.must_be_refused, f"{call}: accepted"
    is_inconsistent = call.spoiled and entry.name in TAKE_RESULTS
    if is_inconsistent or any(t.is_meta for t in tensors) or not _has_a_reference(entry, call.sample, returned):
        return Outcome.UNCHECKED
    halves = [t.dtype for t in tensors if t.is_floating_point() and t.element_size() == 2]
    try:
        # At the tiny sizes that are drawn, a whole gradient may be a few sums that all cancel.
        dtype = halves[0] if call.spoiled and halves else call.dtype
        Expected(entry, call.sample, dtype, largest_term=math.inf).check(call.sample, on_gpu)
    except RuntimeError as error:
        # A GPU finds a bad index where it would use it, and an empty call uses none.
        if on_gpu and any(t.numel() == 0 for t in tensors) and str(error).startswith("brotensor::"):
            return Outcome.UNCHECKED
        raise
    return Outcome.COMPARED
