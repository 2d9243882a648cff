"""CPU stand-ins for the kernels that ATen has only on CUDA, so that the emulator can take those routes.

Each asserts what the real one requires of its arguments, and has the habits that a caller must allow for. What the real
one leaves unwritten is NaN here. They follow torch's sources, and have not been compared with a card.
"""

import contextlib
import warnings

import torch
from torch.nn.attention import SDPBackend

# The names of the stand-ins that have run, and whether torch was set to be deterministic at the time.
calls = []


def _assert_readable(*operands):
    for t in operands:
        assert t.dtype == operands[0].dtype and t.stride(-1) == 1 and t.shape[-1] % 8 == 0 and t.data_ptr() % 16 == 0
        assert all(stride % 8 == 0 for stride, size in zip(t.stride()[:-1], t.shape, strict=False) if size > 1)


def _scores(q, k, additive, scale):
    """On [B, H, L, D], in float32."""
    k = k.float().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return q.float() @ k.mT * (scale or q.shape[3] ** -0.5) + additive


def _attend(q, k, v, additive, scale):
    """A row of -inf has zeros, and a log-sum-exp of -inf. Hidden values are multiplied by 0, so their NaN spreads."""
    scores = _scores(q, k, additive, scale)
    lse = scores.logsumexp(3, keepdim=True)
    weights = (scores - lse.nan_to_num(torch.nan, neginf=0)).exp()
    return (weights @ v.float().repeat_interleave(q.shape[1] // v.shape[1], 1)).to(q.dtype), lse[..., 0]


def _gradients(grad, q, k, v, additive, scale, out, lse):
    """Of q, k, v and the scores."""
    assert lse.dtype == torch.float32 and lse.shape == q.shape[:3] and grad.shape == out.shape
    group, grad = q.shape[1] // k.shape[1], grad.float()
    weights = (_scores(q, k, additive, scale) - lse[..., None]).exp()
    keys, values = (t.float().repeat_interleave(group, 1) for t in (k, v))
    of_scores = weights * (grad @ values.mT - (grad * out).sum(3, keepdim=True))
    of_dots = of_scores * (scale or q.shape[3] ** -0.5)
    of_k, of_v = (t.unflatten(1, (-1, group)).sum(2) for t in (of_dots.mT @ q.float(), weights.mT @ grad))
    return [t.to(q.dtype) for t in (of_dots @ keys, of_k, of_v, of_scores)]


def _hiding(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)


def _flash_sequences(q, k, v, offsets_q, offsets_k, most_q, most_k, dropout, causal, left, right):
    """For each sequence, its rows of q and of k as indices that give [B, L, H, D], and its window as an additive mask."""
    _assert_readable(q, k, v)
    assert q.element_size() == 2 and k.shape == v.shape and q.shape[-1] <= 256 and dropout == 0
    if offsets_q is None:
        spans = [((slice(None), slice(None)),) * 2]
        most_k = k.shape[1]
    else:
        assert all(t.dtype == torch.int32 and t.is_contiguous() for t in (offsets_q, offsets_k)) and len(offsets_q) > 1
        assert most_q > 1 or len(q) == len(offsets_q) - 1, "with one query at most, each sequence must have one"
        for offsets, most, t in ((offsets_q, most_q, q), (offsets_k, most_k, k)):
            assert (
                0 <= offsets[0] <= offsets[-1] <= len(t) and 0 <= offsets.diff().min() <= offsets.diff().max() <= most
            )
        sides = ([(None, slice(*pair)) for pair in t.unfold(0, 2, 1).tolist()] for t in (offsets_q, offsets_k))
        spans = zip(*sides, strict=True)

    # A window as long as the keys is none, and none on one side only is as long as the keys.
    left, right = (-1 if n is None or n >= most_k else n for n in (left, 0 if causal else right))
    if left >= 0 or right > 0:
        left, right = (most_k if n < 0 else n for n in (left, right))
    for rows, keys in spans:
        count_q, count_k = q[rows].shape[1], k[keys].shape[1]
        ahead = torch.arange(count_k) - torch.arange(count_q)[:, None] - (count_k - count_q)
        yield rows, keys, _hiding(((-ahead <= left) | (left < 0)) & ((ahead <= right) | (right < 0)))


def flash_forward(q, k, v, *call, scale=None, window_size_left=None, window_size_right=None):
    out, lse = torch.full_like(q, torch.nan), torch.full(q.shape[:-1], torch.nan)
    for rows, keys, window in _flash_sequences(q, k, v, *call[:6], window_size_left, window_size_right):
        found = _attend(*(t.transpose(1, 2) for t in (q[rows], k[keys], v[keys])), window, scale)
        out[rows], lse[rows] = (t.transpose(1, 2) for t in found)
    lse = lse.nan_to_num(torch.nan, neginf=torch.inf).mT.contiguous()
    return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), q.new_empty(0)


def flash_backward(grad, q, k, v, out, lse, *call, scale=None, window_size_left=None, window_size_right=None):
    _assert_readable(grad, out)
    assert lse.is_contiguous() and call[6].dtype == torch.uint64
    of_q, of_k, of_v = (torch.full_like(t, torch.nan) for t in (q, k, v))
    for rows, keys, window in _flash_sequences(q, k, v, *call[:6], window_size_left, window_size_right):
        inputs = (t.transpose(1, 2) for t in (grad[rows], q[rows], k[keys], v[keys]))
        found = _gradients(*inputs, window, scale, out[rows].transpose(1, 2), lse.mT[rows].mT)
        of_q[rows], of_k[keys], of_v[keys] = (t.transpose(1, 2) for t in found[:3])
    return of_q, of_k, of_v


def _additive(q, k, v, bias, dropout, causal):
    """SDPA's causal limit aligns the first query with the first key."""
    _assert_readable(q, k, v)
    assert dropout == 0 and (bias is None or (bias.dim() == 4 and bias.dtype == q.dtype and bias.stride(3) == 1))
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    return _hiding(visible.tril() if causal else visible) + (0 if bias is None else bias)


def cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    assert q.element_size() == 2 and max(q.shape[3], v.shape[3]) <= 128 and k.shape[2] > 1 and with_lse
    out, lse = _attend(q, k, v, _additive(q, k, v, bias, dropout, causal), scale)
    out = out.masked_fill(lse[..., None].isinf(), torch.nan)
    if q.stride(1) < q.stride(2):  # it follows q's layout
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    seed = torch.empty((), dtype=torch.int64)
    return out, lse[..., None].contiguous(), None, None, q.shape[2], k.shape[2], seed, seed.clone(), None


def cudnn_backward(
    grad, q, k, v, out, lse, seed, offset, bias, offsets_q, _, most_q, most_k, dropout, causal, scale=None
):
    assert not torch.are_deterministic_algorithms_enabled() and seed.dtype == offset.dtype == torch.int64
    assert offsets_q is None and (most_q, most_k) == (q.shape[2], k.shape[2]) and grad.stride() == out.stride()
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous()
    return tuple(_gradients(grad, q, k, v, _additive(q, k, v, bias, dropout, causal), scale, out, lse[..., 0])[:3])


def _assert_suits_efficient(q, k, bias):
    assert q.shape[1] == k.shape[1], "it has no grouped heads"
    if bias is not None:
        assert bias.shape == (*q.shape[:3], k.shape[2]) and bias.data_ptr() % 16 == 0
        assert all(stride % 8 == 0 for stride, size in zip(bias.stride()[:3], bias.shape, strict=False) if size > 1)


def efficient_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale=None):
    _assert_suits_efficient(q, k, bias)
    assert with_lse
    out, lse = _attend(q, k, v, _additive(q, k, v, bias, dropout, causal), scale)
    lse = torch.nn.functional.pad(lse.nan_to_num(torch.nan, neginf=0), (0, -q.shape[2] % 32), value=torch.inf)
    seed = torch.empty((), dtype=torch.int64)
    return out.transpose(1, 2).contiguous().transpose(1, 2), lse, seed, seed.clone()


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale=None):
    _assert_suits_efficient(q, k, bias)
    queries = q.shape[2]
    assert lse.shape[2] % 32 == 0 and lse.is_contiguous() and lse[..., queries:].isposinf().all()
    assert out.transpose(1, 2).is_contiguous()
    additive = _additive(q, k, v, bias, dropout, causal)
    *found, of_scores = _gradients(grad, q, k, v, additive, scale, out, lse[..., :queries])
    if causal:
        of_scores = of_scores + torch.full_like(of_scores, torch.nan).triu(1)
    return *found, of_scores if wanted[3] else None


def _choice_on(capability):
    def choice(q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
        settings, head = torch.backends.cuda, max(q.shape[3], v.shape[3])
        half = q.element_size() == 2 and capability >= 80
        learns_mask = mask is not None and mask.requires_grad
        cudnn = half and capability >= 90 and head <= 128 and k.shape[2] > 1 and not learns_mask
        flash = half and mask is None and q.shape[3] == v.shape[3] and (not causal or q.shape[2] == k.shape[2])
        efficient = q.shape[1] == k.shape[1] and (q.dtype != torch.bfloat16 or capability >= 80)
        for backend, usable in (
            (
                SDPBackend.CUDNN_ATTENTION,
                cudnn and settings.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled(),
            ),
            (SDPBackend.FLASH_ATTENTION, flash and settings.flash_sdp_enabled()),
            (SDPBackend.EFFICIENT_ATTENTION, efficient and settings.mem_efficient_sdp_enabled()),
            (SDPBackend.MATH, settings.math_sdp_enabled()),
        ):
            if usable:
                return backend.value
        raise RuntimeError("No available kernel")

    return choice


def _product_on(capability):
    def product(a, b, dtype):
        assert a.dtype == b.dtype and a.element_size() == 2 and dtype == torch.float32
        assert a.dtype == torch.float16 or capability >= 80
        return a.float() @ b.float()

    return product


def _recorded(function):
    def kernel(*args, **options):
        calls.append((function.__name__, torch.are_deterministic_algorithms_enabled()))
        with torch.autocast("cpu", enabled=False):
            return function(*args, **options)

    return kernel


@contextlib.contextmanager
def cuda_card(capability):
    """Emulated calls take the routes of a card of this compute capability."""
    kernels = {
        "_flash_attention_forward": flash_forward,
        "_flash_attention_backward": flash_backward,
        "_scaled_dot_product_cudnn_attention": cudnn_forward,
        "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
        "_scaled_dot_product_efficient_attention": efficient_forward,
        "_scaled_dot_product_efficient_attention_backward": efficient_backward,
        "mm.dtype": _product_on(capability),
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, function in kernels.items():
            library.impl(name, _recorded(function), "CPU")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it replaces the CPU's
            library.impl("_fused_sdp_choice", _choice_on(capability), "CPU")
        torch.ops._brotensor.emulate_cuda(capability)
        calls.clear()
        try:
            yield
        finally:
            torch.ops._brotensor.emulate_cuda(0)
