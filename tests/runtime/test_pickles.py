"""What a pickle names is still there."""

import pickle

import pytest

import brotensor_torch as bt


def loaded(module, name):
    return pickle.loads(f"cbrotensor_torch.{module}\n{name}\n.".encode())


def test_a_function_is_pickled_under_the_packages_name():
    for function in (bt.gelu, bt.attention, bt.quantize_, bt.patch):
        assert pickle.dumps(function, 0).startswith(f"cbrotensor_torch\n{function.__name__}\n".encode())
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize(
    "path",
    [
        "ops.activation.gelu",
        "ops.multihead.attention",
        "ops.standardise.layer_norm",
        "ops.optim.adam_step",
        "ops.linear.linear",
        "_gguf.PackedTensor",
        "_info.OpInfo",
        "_tracing.set_decompositions",
        "_user_ops.BinaryOpConfig",
    ],
)
def test_a_name_of_the_first_release(path):
    module, _, name = path.rpartition(".")
    assert loaded(module, name) is getattr(bt, name)


def test_a_gguf_model_of_the_first_release_says_how_to_save_it():
    refuse = loaded("integrations._gguf", "_refuse_to_save")
    with pytest.raises(NotImplementedError, match=r"run `del model\.save_pretrained`"):
        refuse("folder")
