import gc
import os

import pytest
import torch
from hypothesis import settings

os.environ["BROTENSOR_STRICT"] = "1"
# Inductor would otherwise try each instruction set in a process of its own, again for each of ours.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

from brotensor_torch._testing.compare import full_precision
from brotensor_torch._testing.table import table
from tests.support.backends import KINDS, STRICT

gc.set_threshold(50_000)  # tracing and importing make many objects, and little garbage

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--family", action="append", default=[], help="run only the tests of this family of ops")
    parser.addoption("--calls", type=int, default=0, help="how many random calls each op gets, in test_properties")


def pytest_collection_modifyitems(config, items):
    families = set(config.getoption("family"))
    if unknown := families - {entry.family for entry in table().values()}:
        raise pytest.UsageError(f"no family is named {', '.join(sorted(unknown))}")

    def family_of(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params["entry"].family if "entry" in params else params.get("family", item.path.parent.name)

    if families:
        config.hook.pytest_deselected(items=[item for item in items if family_of(item) not in families])
        items[:] = [item for item in items if family_of(item) in families]


def pytest_collection_finish():
    # What has been imported stays for good, and the collector would otherwise walk it thousands of times.
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _full_precision():
    with full_precision():
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all the processes of a run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="module")
def empty_cache(tmp_path_factory):
    """For what users' ops compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BROTENSOR_CACHE", str(folder := tmp_path_factory.mktemp("a cache")))
        yield folder


@pytest.fixture(params=KINDS, ids=str)
def backend(request):
    with request.param.active():
        yield request.param


@pytest.fixture(params=STRICT, ids=str)
def strict_backend(request):
    with request.param.active():
        yield request.param


@pytest.fixture(scope="session")
def smollm2():
    import generate

    try:
        return generate.fetch(generate.DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(f"{generate.DEFAULT_MODEL} cannot be fetched: {error}")
