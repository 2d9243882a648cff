"""The gated units keep their kernels under `torch.func`."""

from ..._runtime.func.kernels import by_rows

RULES = dict.fromkeys(["swiglu", "geglu", "geglu_exact"], by_rows("x", "other"))
