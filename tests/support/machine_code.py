"""Compiles kernels with nvcc, and counts the instructions on their hot paths."""

import re
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

from brotensor_torch._build import cuda
from brotensor_torch._build.flags import NVCC_FLAGS
from brotensor_torch._build.layout import CSRC

NVDISASM = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/nvdisasm")


@dataclass(frozen=True)
class Compiled:
    cubin: Path
    symbol: str
    registers: int
    stack_bytes: int
    spilled_bytes: int


def compile_unit(unit, sm, include=CSRC):
    """The kernels of a .cu file."""
    toolkit, cubin = cuda.find_toolkit(), Path(f"{unit}.{sm}.cubin")
    assert toolkit, "nvcc was not found"
    flags = [*COMMON_NVCC_FLAGS, *NVCC_FLAGS, "-Werror=all-warnings", f"-arch=sm_{sm}", "-Xptxas=-v", f"-I{include}"]
    done = subprocess.run(
        [toolkit.home / "bin/nvcc", *flags, "-cubin", unit, "-o", cubin], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    pattern = (
        r"properties for (\w+entry\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*\n.*Used (\d+) registers"
    )
    return [
        Compiled(cubin, symbol, int(registers), int(stack), int(spilled))
        for symbol, stack, spilled, registers in re.findall(pattern, done.stderr)
    ]


def compile_kernels(header, names, folder, sm, include=CSRC):
    """Only these kernels of a header, by name."""
    lines = ['#include "gpu/device.h"', "#undef BT_KERNEL", "#define BT_KERNEL(...)", f'#include "{header}"']
    lines.append("namespace bt::gpu {")
    for i, name in enumerate(names):
        lines += [
            f"struct Chosen{i}_ : {name} {{}};",
            f'BT_ENTRY("", EntryOf<Chosen{i}_, decltype(Chosen{i}_::run)>::address())',
        ]
    (unit := folder / "chosen.cu").write_text("\n".join([*lines, "}\n"]))
    return {names[int(re.search(r"Chosen(\d+)_", k.symbol)[1])]: k for k in compile_unit(unit, sm, include)}


def resident_blocks(kernel, threads, shared_bytes):
    """On a multiprocessor of sm_90. Each of its four schedulers has 16,384 registers, which warps take 256 at a time."""
    warps = 4 * (16384 // (-(-kernel.registers // 8) * 256))
    return min(32, 2048 // threads, warps // (threads // 32), 228 * 1024 // (shared_bytes + 1024))


@dataclass(frozen=True)
class Instruction:
    opcode: str
    successors: tuple[int, ...]


def disassemble(kernel):
    symbols = subprocess.run(["readelf", "-sW", kernel.cubin], capture_output=True, text=True).stdout
    index = re.search(rf"^ *(\d+):.* {kernel.symbol}$", symbols, re.M)[1]
    text = subprocess.run(
        [NVDISASM, "-c", "-fun", index, kernel.cubin], capture_output=True, text=True, check=True
    ).stdout
    labels, lines = {}, []
    for label, guard, opcode, operands in re.findall(
        r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(@\S+)? *([A-Z][\w.]*)(.*);", text, re.M
    ):
        if label:
            labels[label] = len(lines)
        else:
            lines.append((guard, opcode, operands))

    def successors(at, guard, opcode, operands):
        jumps = opcode.startswith(("BRA", "BRX"))
        targets = [labels[label] for label in re.findall(r"\.L_x_\d+", operands)] if jumps else []
        is_conditional = guard or (opcode.startswith("BRA") and "," in operands)
        ends = (jumps or opcode.startswith(("EXIT", "RET"))) and not is_conditional
        return (*targets, *([] if ends else [at + 1]))

    return [Instruction(line[1], successors(at, *line)) for at, line in enumerate(lines)]


def hot_path(code, work, loop=None):
    """The opcodes of the shortest path that does the `work`: so many instructions of each pattern. Or None.

    With `loop`, the path is one turn of the innermost loop that holds every opcode of that pattern, and otherwise it
    runs from the kernel's start to an exit. Loops within it take one turn, and it calls no slow path.
    """
    if loop:
        held = [at for at, instruction in enumerate(code) if re.match(loop, instruction.opcode)]
        jumps = [(to, at) for at, instruction in enumerate(code) for to in instruction.successors]
        first, last = min(((to, at) for to, at in jumps if to <= held[0] and at >= held[-1]), key=lambda j: j[1] - j[0])
        ends = [last]
    else:
        first, ends = 0, [at for at, instruction in enumerate(code) if instruction.opcode == "EXIT"]

    # For each instruction, and each amount of work that is left on reaching it: how many were issued, and which.
    reached = {first: {tuple(work.values()): (0, None)}}
    for at in range(first, max(ends)):
        opcode = code[at].opcode
        for left, (issued, trail) in ({} if opcode.startswith("CALL") else reached.get(at, {})).items():
            left = tuple(
                max(count - bool(re.match(pattern, opcode)), 0) for pattern, count in zip(work, left, strict=True)
            )
            for ways in (reached.setdefault(to, {}) for to in code[at].successors if to > at):
                if left not in ways or issued + 1 < ways[left][0]:
                    ways[left] = issued + 1, (opcode, trail)
    done = [way for end in ends for left, way in reached.get(end, {}).items() if not any(left)]
    if not done:
        return None
    path, (_, trail) = [code[ends[0]].opcode], min(done, key=lambda way: way[0])
    while trail:
        opcode, trail = trail
        path.append(opcode)
    return path[::-1]


def loads_in_flight(path):
    """The most wide loads that are issued with no arithmetic on floats and no barrier between them."""
    runs = re.split(r"\b(?:F(?:ADD|MUL|FMA|MNMX)|BAR)\S*", " ".join(path))
    return max(len(re.findall(r"\bLDG\.\S*128", run)) for run in runs)
