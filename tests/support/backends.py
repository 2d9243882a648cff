"""Everything that can run an op on this machine."""

import contextlib
import ctypes
import os
import sys
from dataclasses import dataclass

import torch

from brotensor_torch._build.layout import EMULATOR, library_path
from brotensor_torch._runtime.library import LOADED
from tests.support.aten_stand_ins import cuda_card

# `make gpu-report` tests one back end. For a card it builds no emulator.
ONLY = os.environ.get("BROTENSOR_TEST_BACKEND")
WITH_EMULATOR = ONLY not in ("cuda", "mps")

if WITH_EMULATOR:
    ctypes.CDLL(str(LOADED), ctypes.RTLD_GLOBAL)  # the emulator links against it
    if not library_path(EMULATOR).exists():
        raise ImportError("the tests need the emulator's library: run `make build`")
    torch.ops.load_library(str(library_path(EMULATOR)))
    if sys.platform == "darwin":  # where users' emulated ops look for its symbols as they load
        ctypes.CDLL(str(library_path(EMULATOR)), ctypes.RTLD_GLOBAL)

internal = torch.ops._brotensor


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"
    level: int = 3  # of the instruction set
    emulation: str = "off"
    reversed: bool = False
    capability: int = 0  # of the CUDA card whose routes the emulator takes

    @property
    def on_gpu(self):
        return self.device != "cpu" or self.emulation != "off"

    def __str__(self):
        return self.name

    @contextlib.contextmanager
    def active(self):
        with contextlib.ExitStack() as undo:
            internal.limit_instruction_set(self.level)
            undo.callback(internal.limit_instruction_set, 3)
            if WITH_EMULATOR or self.emulation != "off":
                internal.emulate(self.emulation, self.reversed)
                undo.callback(internal.emulate, "off", False)
            if self.capability:
                undo.enter_context(cuda_card(self.capability))
            yield self


@contextlib.contextmanager
def route(name):
    internal.force_route(name)
    try:
        yield
    finally:
        internal.force_route("automatic")


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Traffic:
    """As in csrc/gpu/emulator/traffic.h."""

    blocks: int
    bytes: int
    sectors: int
    bank_conflicts: int


@contextlib.contextmanager
def counting(what):
    """Gives a dict that ends up with each emulated kernel's Traffic. With "blocks" the kernels do not run."""
    traffic = {}
    internal.count(what)
    try:
        yield traffic
    finally:
        internal.count("off")
        traffic |= {name: Traffic(*counts) for name, counts in internal.take_traffic().items()}


@contextlib.contextmanager
def guard_bands():
    """New CPU tensors are full of NaN, and nothing may be written just outside one."""
    if not WITH_EMULATOR:
        yield
        return
    internal.guard_allocations(True)
    try:
        yield
    finally:
        internal.guard_allocations(False)
    assert_bands_are_whole()


def assert_bands_are_whole():
    assert not WITH_EMULATOR or internal.take_breaches() == 0, "something wrote outside a tensor"


@contextlib.contextmanager
def running_on(backend, note=""):
    """For a test that takes several back ends in turn, inside `guard_bands`. A failure names the one that it was on."""
    try:
        with backend.active():
            yield
            assert_bands_are_whole()
    except (AssertionError, RuntimeError) as error:
        raise AssertionError(f"on {backend}{note}: {error}") from error


def _instruction_sets():
    found = {}
    for level in range(4):
        internal.limit_instruction_set(level)
        name = internal.instruction_set().lower().replace("-", "").replace(" with ", "_")
        found.setdefault(name, Backend(name, level=level))
    return list(found.values())


INSTRUCTION_SETS = _instruction_sets()
CPU = INSTRUCTION_SETS[-1]
EMULATED = Backend("emulator", emulation="direct")
REVERSED = Backend("reversed", emulation="direct", reversed=True)
# The other thread order too, with the real Metal launcher on the way, Apple's matrices, and its 32 KB of shared memory.
MOCK_METAL = Backend("mock_metal", emulation="metal", reversed=True)
# With stand-ins for ATen's CUDA kernels. SDPA prefers cuDNN's on the first and FlashAttention on the second, and the
# third has neither.
AS_CUDA = [Backend(f"as_sm{number}", emulation="direct", capability=number) for number in (90, 80, 75)]
HARDWARE = [
    Backend(device, device)
    for device, present in (("cuda", torch.cuda.is_available()), ("mps", torch.backends.mps.is_available()))
    if present
]

ALL = [*INSTRUCTION_SETS, EMULATED, MOCK_METAL, *HARDWARE]
# One of each kind of kernel, for tests that vary something else.
KINDS = [CPU, EMULATED, *HARDWARE]
# Those on which a bad index raises at once. On hardware it is reported late, and CUDA's context does not survive it.
STRICT = [CPU, EMULATED]


def grouped(backends):
    """Back ends that take the same tensors, and so can share a reference's results. `make gpu-report` has one alone."""
    chosen = [on for on in backends if ONLY in (None, on.name)]
    return [tuple(on for on in chosen if on.device == device) for device in dict.fromkeys(on.device for on in chosen)]
