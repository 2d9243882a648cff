import pytest
import torch

import brotensor_torch as bt
from tests.support.table import ENTRIES


def test_an_op_with_overloads():
    info = bt.op_info("brotensor::add")
    assert [schema.partition("(")[0] for schema in info.schemas] == [
        f"brotensor::add.{o}" for o in ("Tensor", "Scalar", "out")
    ]
    assert (info.name, info.schema_version, info.autocast, info.deterministic) == ("add", 1, "promote", True)
    assert info.tags == (torch.Tag.pointwise, torch.Tag.pt2_compliant_tag)
    assert {torch.bfloat16, torch.float64, torch.int32} < set(info.dtypes)


def test_policies_and_dtypes():
    assert [bt.op_info(name).autocast for name in ("linear", "swiglu", "gelu")] == ["lower", "promote", "none"]
    kernels = [bt.op_info(name).kernels["cpu"] for name in ("gelu", "fft", "linear", "mha")]
    assert kernels == ["kernel", "ATen", "kernel and ATen", "composition"]
    assert bt.op_info("gguf_linear").dtypes == (torch.float32, torch.float16, torch.bfloat16)


def test_every_op_is_described_as_the_dispatcher_serves_it():
    for entry in ENTRIES:
        info = bt.op_info(entry.function_name)
        assert str(entry.op._schema) in info.schemas and list(info.kernels) == ["cpu", "cuda", "mps"]
        for device, kernel in info.kernels.items():
            registered = torch._C._dispatch_has_kernel_for_dispatch_key(entry.op.name(), device.upper())
            assert (kernel not in ("composition", "reference")) == registered
            assert (kernel == "composition") == entry.composed


def test_a_name_that_is_no_op():
    with pytest.raises(ValueError, match=r"name must be that of an op, got 'rmsnorm'; did you mean 'rms_norm'\?"):
        bt.op_info("rmsnorm")
    with pytest.raises(TypeError, match="name must be a string"):
        bt.op_info(bt.add)
