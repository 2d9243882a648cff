"""The gated delta rule of flash-linear-attention 0.6, with its signatures and meaning, on every device.

Import this module in place of `fla.ops.gated_delta_rule`. Both functions run `gated_delta_rule`, take float32 too, and
have gradients. An option that is not supported raises `NotImplementedError` with its name.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._ops.gradients import wide_dtype
from .._runtime.check import Check
from .._runtime.library import ops

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]


def _run(
    check: Check,
    tokens: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    l2norm_qk: bool,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    transpose_state_layout: bool = False,
    head_first: bool = False,
    **unknown: Any,
) -> tuple[Tensor, Tensor | None]:
    check.unsupported("head_first", head_first, False)
    for name, value in unknown.items():
        check.unsupported(name, value)
    q, k, v, g, beta = tokens
    wide = wide_dtype(q)

    if use_gate_in_kernel:
        if A_log is None:
            check.fail("A_log", "must be given with use_gate_in_kernel, got None")
        check.floating("A_log", A_log, g.shape[-1:])
        check.floating("dt_bias", dt_bias, g.shape[-1:])
        g = -A_log.to(wide).exp() * F.softplus(g.to(wide) + (0 if dt_bias is None else dt_bias))
    for name, t in (("A_log", A_log), ("dt_bias", dt_bias)):
        check.that(use_gate_in_kernel or t is None, name, "needs use_gate_in_kernel=True, got a tensor without it")
    if use_beta_sigmoid_in_kernel:
        beta = beta.to(wide).sigmoid() * (2 if allow_neg_eigval else 1)
    elif allow_neg_eigval:
        check.fail("allow_neg_eigval", "needs use_beta_sigmoid_in_kernel=True, got True without it")

    turned = state_v_first or transpose_state_layout
    if turned and initial_state is not None:
        check.rank("initial_state", initial_state, 4, "[sequences, Hv, V, K]")
        initial_state = initial_state.mT
    o, state = ops.gated_delta_rule.default(q, k, v, g, beta, initial_state, cu_seqlens, scale, l2norm_qk)
    return o, (state.mT.contiguous() if turned else state) if output_final_state else None


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the final state or None. `use_gate_in_kernel`, `A_log` and `dt_bias` are taken by keyword.

    No call reads offsets back to the host, so `use_graph` always holds, and `cu_seqlens_cpu` and `max_num_seqs` are
    only checked. So is `chunk_size`: the rule is the same for each, and our kernels have their own.
    `chunk_indices`, `cp_context`, `return_intermediate_states` and `disable_recompute` are not supported.
    """
    check = Check("chunk_gated_delta_rule", "q", q)
    check.given(g=g, beta=beta)
    check.unsupported("chunk_indices", chunk_indices)
    chunk_size = kwargs.pop("chunk_size", 64)
    check.that(chunk_size in (16, 32, 64), "chunk_size", "must be 16, 32 or 64, got ", chunk_size)
    check.unsupported("cp_context", cp_context)
    check.unsupported("return_intermediate_states", return_intermediate_states, False)
    check.unsupported("disable_recompute", disable_recompute, False)
    if cu_seqlens_cpu is not None:
        check.that(cu_seqlens is not None, "cu_seqlens", "must be given with cu_seqlens_cpu, got None")
        check.shape("cu_seqlens_cpu", cu_seqlens_cpu, None if cu_seqlens is None else cu_seqlens.shape)
    if max_num_seqs is not None and cu_seqlens is not None:
        count = cu_seqlens.numel() - 1
        check.that(count <= max_num_seqs, "max_num_seqs", "must be at least ", count, ", got ", max_num_seqs)
    options = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, cu_seqlens
    return _run(check, (q, k, v, g, beta), scale, initial_state, output_final_state, *options, **kwargs)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the final state or None. Without g nothing decays, and beta defaults to ones.

    `gk` and `gv` are not supported.
    """
    check = Check("fused_recurrent_gated_delta_rule", "q", q)
    check.given(v=v)
    check.unsupported("gk", gk)
    check.unsupported("gv", gv)
    check.that(g is not None or not use_gate_in_kernel, "g", "must be given with use_gate_in_kernel, got None")
    g, beta = v.new_zeros(v.shape[:-1]) if g is None else g, v.new_ones(v.shape[:-1]) if beta is None else beta
    options = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, cu_seqlens
    gate = use_gate_in_kernel, A_log, dt_bias
    return _run(check, (q, k, v, g, beta), scale, initial_state, output_final_state, *options, *gate, **kwargs)
