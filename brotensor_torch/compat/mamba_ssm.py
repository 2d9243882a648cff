"""The scans of mamba-ssm 2.2, with its signatures and meaning, on every device.

Import these names from here, and not from its three modules.
"""

import math

import torch
from torch import Tensor

from .._runtime.check import Check
from .._runtime.library import ops

__all__ = ["mamba_chunk_scan_combined", "selective_scan_fn", "selective_state_update"]


def _by_token(check: Check, name: str, t: Tensor, u: Tensor) -> Tensor:
    """B or C as `[B, L, G, N]`."""
    check.that(2 <= t.dim() <= 4, name, "must be [C, N], [B, N, L] or [B, G, N, L], got shape ", t.shape)
    if t.dim() == 2:
        return t.expand(len(u), u.shape[2], -1, -1)
    return (t[:, None] if t.dim() == 3 else t).permute(0, 3, 1, 2)


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`selective_scan` on `[B, C, L]` in either layout. A must be real."""
    check = Check("selective_scan_fn", "u", u)
    check.rank("u", u, 3, "[B, C, L]")
    check.floating("delta", delta, u.shape)
    check.floating("z", z, u.shape)
    B, C = _by_token(check, "B", B, u), _by_token(check, "C", C, u)
    if B.shape[2] != C.shape[2]:
        groups = math.lcm(B.shape[2], C.shape[2])
        B, C = (t.repeat_interleave(groups // t.shape[2], 2) for t in (B, C))
    y, state = ops.selective_scan.default(
        u.mT, delta.mT, A, B, C, D, None if z is None else z.mT, delta_bias, delta_softplus
    )
    return (y.mT, state) if return_last_state else y.mT


def _is_one_for_each_head(t: Tensor | None, first: int) -> bool:
    """Whether it was expanded along its dimensions from this one on."""
    return t is None or all(
        size == 1 or stride == 0 for size, stride in zip(t.shape[first:], t.stride()[first:], strict=True)
    )


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token of either scan, on a state of `[B, C, N]` or `[B, H, P, N]`, in place. Nothing gets a gradient."""
    check = Check("selective_state_update", "x", x)
    check.that(x.dim() in (2, 3), "x", "must be [B, C] or [B, H, P], got shape ", x.shape)
    check.floating("dt", dt, x.shape)
    check.floating("z", z, x.shape)
    check.floating("A", A, (*x.shape[1:], state.shape[-1]))
    check.floating("dt_bias", dt_bias, x.shape[1:])
    check.floating("D", D, x.shape[1:])
    with torch.no_grad():
        chosen = state if state_batch_indices is None else state[state_batch_indices]
        B, C = (t[:, None, None] if t.dim() == 2 else t[:, None] for t in (B, C))
        if (
            x.dim() == 3
            and _is_one_for_each_head(dt, 2)
            and _is_one_for_each_head(A, 1)
            and _is_one_for_each_head(dt_bias, 1)
        ):
            gate, bias = None if z is None else z[:, None], None if dt_bias is None else dt_bias[:, 0]
            y = ops.ssd_scan_step.default(
                x[:, None], dt[:, None, :, 0], A[:, 0, 0], B, C, chosen, D, gate, bias, dt_softplus
            )
        else:
            gate = None if z is None else z.flatten(1)[:, None]
            D, dt_bias = (None if t is None else t.flatten() for t in (D, dt_bias))
            flat = chosen.flatten(1, -2)
            tokens = x.flatten(1)[:, None], dt.flatten(1)[:, None]
            y = ops.selective_scan_step.default(*tokens, A.flatten(0, -2), B, C, flat, D, gate, dt_bias, dt_softplus)
            if x.dim() == 3:  # flattening may have made a copy
                chosen.copy_(flat.view(chosen.shape))
        if state_batch_indices is not None:
            state[state_batch_indices] = chosen
    return y.view(x.shape)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`ssd_scan`. No `chunk_size` changes the result. `return_varlen_states`, which `cu_seqlens` is for, is refused."""
    check = Check("mamba_chunk_scan_combined", "x", x)
    check.that(chunk_size > 0, "chunk_size", "must be positive, got ", chunk_size)
    check.unsupported("return_varlen_states", return_varlen_states, False)
    check.unsupported("cu_seqlens", cu_seqlens)
    low, high = None if dt_limit[0] == -math.inf else dt_limit[0], None if dt_limit[1] == math.inf else dt_limit[1]
    y, state = ops.ssd_scan.default(x, dt, A, B, C, D, z, dt_bias, dt_softplus, low, high, initial_states, seq_idx)
    return (y, state) if return_final_states else y
