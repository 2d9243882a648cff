"""However its operands are placed, an op of the table gives what one process does, or refuses and writes nothing."""

import random
from itertools import islice

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_leaves, tree_map_only

from brotensor_torch._runtime.sharding.call import _rules_of
from brotensor_torch._testing.compare import describe
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table
from tests.support.sharding import THOROUGH, P, R, assert_same, run, spread
from tests.support.table import each

# How many placements each sample gets.
TRIES = 12 if THOROUGH else 3

PUBLIC = [entry for entry in table().values() if not entry.name.startswith("_") and entry.family != "optim"]
RULED = [entry for entry in PUBLIC if _rules_of(entry.op)]


def drawn(tensors, mesh, chance, sums):
    """On each mesh dimension one operand is split, mostly the first, and now and then others are too."""

    def any_of(t):
        return chance.choice(
            [*map(Shard, range(t.dim())), *[P] * (sums and t.is_floating_point() and t.isfinite().all())] or [R]
        )

    leads = [chance.choice([next(iter(tensors)), chance.choice([*tensors])]) for _ in range(mesh.ndim)]
    return {n: [any_of(t) if n == lead or chance.random() < 0.2 else R for lead in leads] for n, t in tensors.items()}


@each(RULED)
def test_any_placements(entry, line, grid):
    mesh, chance, written = grid if line.size() == 4 else line, random.Random(entry.name), entry.written
    for sample in islice(entry.samples(Make(torch.float64 if entry.float64 else torch.float32)), entry.typical):
        sample |= {"dropout_p": 0.0} if "dropout_p" in sample else {}  # split heads draw other numbers
        tensors = {name: t for name, t in sample.items() if isinstance(t, torch.Tensor)}
        differentiable = [name for name, _ in entry.wanting_gradients(sample)]
        plain = tree_map_only(torch.Tensor, torch.clone, sample)
        expected = run(entry.op, plain, differentiable), [plain[name] for name in written]
        for _ in range(TRIES):
            places = drawn(tensors, mesh, chance, sums=True)
            placed = sample | {name: spread(t, mesh, *places[name]) for name, t in tensors.items()}
            what = f"{entry.name}({describe(sample)}) with {places}"
            try:
                actual = run(entry.op, placed, differentiable), [placed[name] for name in written]
            except RuntimeError as error:
                assert written and "cannot be written with the placements" in str(error), what
                assert_same([placed[name] for name in written], [sample[name] for name in written], what)
            else:
                assert_same(actual, expected, what)


@each([entry for entry in PUBLIC if entry not in RULED])
def test_an_op_without_a_rule_says_so(entry, line):
    sample = tree_map_only(torch.Tensor, lambda t: spread(t, line, R), next(iter(entry.samples(Make(torch.float32)))))
    for wants_gradients in (False, True):
        for t in tree_leaves([sample.get(name) for name in entry.differentiable]):
            if t is not None and t.is_floating_point():
                t.requires_grad_(wants_gradients)
        with pytest.raises(
            NotImplementedError, match=rf"^brotensor::{entry.name}: \w+ is a DTensor, but this op has no"
        ):
            entry.op(**sample)
