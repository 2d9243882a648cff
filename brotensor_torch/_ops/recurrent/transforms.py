"""The recurrences keep their kernels under `torch.func`, where their references would keep a state for every token."""

import functools

from ..._runtime.func.kernels import by_rows, on_kernels

_SCAN = functools.partial(on_kernels, rows=("x", "dt", "B", "C", "z", "initial_state", "seq_idx"), joins=True)
RULES = {"selective_scan": _SCAN, "ssd_scan": _SCAN, "gated_delta_rule": by_rows(), "lstm": by_rows()}
