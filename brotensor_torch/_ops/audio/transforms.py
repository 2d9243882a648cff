"""The reference of this one writes in place, which `vmap` cannot follow."""

from ..._runtime.func.kernels import by_rows

RULES = {"vq_encode": by_rows("x")}
