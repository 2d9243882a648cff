"""The packed products keep their kernels under `torch.func`, where their references would expand the weight."""

from ..._runtime.func.kernels import by_rows

RULES = dict.fromkeys(["gguf_linear", "linear_int8w"], by_rows("x"))
