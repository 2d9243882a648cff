"""The C++ around the expressions of a user's op. csrc/ops/pointwise/user_ops.cpp knows the names that are made here."""

from dataclasses import dataclass

import torch

# The type that each dtype is computed in, in the order of PointwiseLoops::by_dtype.
ARITHMETIC = {
    torch.float32: "float",
    torch.float16: "float",
    torch.bfloat16: "float",
    torch.float64: "double",
    torch.int32: "int",
    torch.int64: "i64",
}


@dataclass(frozen=True)
class Expression:
    field: str  # of the config, which the compiler gives as the file of an error
    text: str


def _functor(name: str, expression: Expression) -> str:
    return f"""
namespace expression {{
template <typename T>
BT_FN T {name}(const T a, const T b) {{
  (void)a, (void)b;
  return static_cast<T>(
#line 1 "{expression.field}"
{expression.text}
  );
#line 1 "generated"
}}
}}
namespace bt {{
struct {name} {{
  BT_INPUTS(a, b)
  BT_OUTPUTS(y)
  BT_APPLY {{ out.y = expression::{name}<V>(in.a, in.b); }}
}};
}}
"""


@dataclass(frozen=True)
class UserSource:
    op: str
    dtypes: tuple[torch.dtype, ...]
    cpu_real: Expression
    cpu_integer: Expression
    gpu_real: Expression
    gpu_integer: Expression

    def _types(self, on_gpu: bool) -> list[str]:
        return sorted({ARITHMETIC[dtype] for dtype in self.dtypes} - ({"double"} if on_gpu else set()))

    def _name(self, arithmetic: str, prefix: str = "User") -> str:
        return f"{prefix}{'Real' if arithmetic in ('float', 'double') else 'Integer'}_{self.op}"

    def _definitions(self, on_gpu: bool, prefix: str = "User") -> str:
        real, integer = (self.gpu_real, self.gpu_integer) if on_gpu else (self.cpu_real, self.cpu_integer)
        used = {self._name(t, prefix): real if t in ("float", "double") else integer for t in self._types(on_gpu)}
        return "".join(_functor(name, expression) for name, expression in used.items())

    def cpu_unit(self) -> str:
        """It also holds the GPU's expressions, so that a fault in one shows on a machine that has no GPU."""
        loops = [
            f"cpu::user::scalar_loop<{self._name(t)}, {t}>" if t in self._types(False) and d.itemsize > 2 else "nullptr"
            for d, t in ARITHMETIC.items()
        ]
        text = '#define BT_ISA user\n#include "common/export.h"\n#include "cpu/pointwise_loops.h"\n'
        text += '#include "common/expression.h"\n'
        text += self._definitions(False)
        checks = ""
        if self.gpu_real != self.cpu_real:
            text += self._definitions(True, "Checked")
            checks = "".join(f"  expression::{self._name(t, 'Checked')}<{t}>(1, 1);\n" for t in self._types(True))
        return f"""{text}
using namespace bt;
[[maybe_unused]] static void check_gpu_expressions() {{
{checks}}}
extern "C" BT_EXPORT const cpu::PointwiseLoops* bt_loops() {{
  static constexpr cpu::PointwiseLoops loops = {{2, 1, {{nullptr, {", ".join(loops)}}}}};
  return &loops;
}}
"""

    def gpu_header(self) -> str:
        """What Metal is given, and the heart of the unit for CUDA or the emulator."""
        kernels = [f"PointwiseMixed<{self._name(t)}, {t}>" for t in self._types(True)]
        kernels += [f"Pointwise<{self._name('float')}>"] * ("float" in self._types(True))
        listed = "".join(f"BT_KERNEL({kernel})\n" for kernel in kernels)
        includes = '#include "gpu/pointwise_mixed.h"\n#include "common/expression.h"\n'
        return f"{includes}{self._definitions(True)}\nnamespace bt {{\nnamespace gpu {{\n{listed}}}\n}}\n"

    def gpu_unit(self) -> str:
        return f"""#include "common/export.h"
{self.gpu_header()}
extern "C" BT_EXPORT const bt::gpu::Entry* bt_entries() {{ return bt::gpu::Entry::first; }}
"""
