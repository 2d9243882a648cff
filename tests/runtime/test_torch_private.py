"""torch's private names stand in one module. Most fail as it is imported if they move; these tests cover the rest."""

import ast
import re

import pytest
import torch
from torch.autograd import forward_ad

from brotensor_torch._runtime import torch_private
from tests.support.processes import ROOT

PRIVATE_PATH = re.compile(r"(torch|Tensor|DTensor|forward_ad)(\.\w+)*\._[a-zA-Z]")
PRIVATE_ATTRIBUTES = {"_schema", "_opname", "_handle", "_version", "_local_tensor"}


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from filter(PRIVATE_PATH.match, (f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            is_ours = "ops._brotensor" in text or "classes._brotensor" in text
            if node.attr in PRIVATE_ATTRIBUTES or (PRIVATE_PATH.match(text) and not is_ours):
                yield text


def test_no_other_module_has_one():
    files = (ROOT / "brotensor_torch").rglob("*.py")
    found = {path: set(private_names(ast.parse(path.read_text(encoding="utf-8")))) for path in files}
    assert {path.name: names for path, names in found.items() if names}.keys() == {"torch_private.py"}


def test_the_state_of_autograd():
    t = torch.zeros(2)
    assert torch_private.version_of(t.add_(1)) == 1 and not torch_private.in_forward_mode()
    with forward_ad.dual_level():
        assert torch_private.in_forward_mode()


def test_dynamos_frame_is_found():
    seen, written = [], []

    @torch.compiler.assume_constant_result
    def ask():
        seen.append((torch_private.has_seen(written), torch_private.has_written(written)))
        return 1

    @torch.compile(backend="eager", fullgraph=True)
    def function(x):
        x = x + ask()
        written.append(0)
        return x + ask()

    function(torch.zeros(1))
    assert seen == [(False, False), (True, True)]


def test_the_compilers_settings_are_found():
    from torch._inductor.virtualized import V

    assert torch_private.partitioner_config().activation_memory_budget == 1 and not torch_private.is_packaging()
    with V.set_aot_compilation(True):
        assert torch_private.is_packaging()


def test_dtensors_replication_is_found():
    from torch.distributed.tensor.experimental import implicit_replication

    assert not torch_private.replicates_implicitly()
    with implicit_replication():
        assert torch_private.replicates_implicitly()


@pytest.mark.parametrize(
    "name",
    [
        "_parameters",
        "_buffers",
        "_modules",
        "_non_persistent_buffers_set",
        "_apply",
        "_save_to_state_dict",
        "_load_from_state_dict",
        "_load_state_dict_pre_hooks",
        "_register_load_state_dict_pre_hook",
        "_compiled_call_impl",
        "_forward_hooks",
        "_forward_pre_hooks",
    ],
)
def test_what_our_layers_override_or_set_in_a_module_is_there(name):
    assert hasattr(torch.nn.Linear(1, 1), name)
