"""torch.compile's disk caches never serve a graph that another release or another processor made."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import brotensor_torch as bt
from brotensor_torch._runtime import compile_cache as _compile_cache
from tests.support.processes import ROOT, python


def tag_while_compiling():
    """The tag that a back end, and so its cache, is given."""
    tags = []

    def backend(graph, inputs):
        tags.append(torch.compiler.config.cache_key_tag)
        return graph

    torch.compiler.reset()
    torch.compile(bt.gelu, backend=backend, fullgraph=True)(torch.ones(2))
    return tags[0]


def test_the_tag_holds_the_version_and_the_instruction_set():
    tag = tag_while_compiling()
    assert f"version {bt.__version__}" in tag and torch.backends.cpu.get_cpu_capability() in tag


def test_it_survives_another_thread_and_a_users_own_tag():
    ours = tag_while_compiling()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(tag_while_compiling).result() == ours
    with torch.compiler.config.patch(cache_key_tag="[mine]"):
        assert tag_while_compiling() == tag_while_compiling() == "[mine]" + ours


def test_it_changes_with_each_source_that_can_change_a_graph(tmp_path, monkeypatch):
    for name, folder in (("PACKAGE", "brotensor_torch"), ("CSRC", "csrc")):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("_lib", "__pycache__"))
        monkeypatch.setattr(_compile_cache, name, tmp_path / folder)
    digest = _compile_cache._sources_digest.__wrapped__
    traced = [
        f"brotensor_torch/{name}.py" for name in ("_ops/loss/loss", "_ops/pointwise/reference", "_runtime/tracing")
    ]
    traced += ["csrc/ops/norm/rms_norm_ops.cpp", "csrc/host/check.cpp"]
    for name in [*traced, "csrc/ops/norm/rms_norm_cpu.cpp", "brotensor_torch/_ops/norm/rms_norm_cases.py"]:
        before = digest()
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes() + b"\n")
        assert (digest() != before) == (name in traced), name


@pytest.mark.slow
def test_a_cache_that_one_instruction_set_filled_is_right_under_another(tmp_path):
    code = """if True:
        import torch, brotensor_torch as bt
        from torch._dynamo.utils import counters
        def f(x):
            return bt.rms_norm(bt.silu(x).cos()).sum(-1)
        x = torch.randn(5, 100)
        torch.testing.assert_close(torch.compile(f, fullgraph=True)(x), f(x))
        print(counters["inductor"]["fxgraph_cache_hit"])
    """
    own = torch.backends.cpu.get_cpu_capability().lower()
    other = "avx2" if own == "avx512" else "default"
    runs = [python(code, TORCHINDUCTOR_CACHE_DIR=str(tmp_path), ATEN_CPU_CAPABILITY=isa) for isa in (own, other, own)]
    assert runs == [["0"], ["1" if own == other else "0"], ["1"]]
