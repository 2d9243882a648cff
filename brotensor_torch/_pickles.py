"""Keeps valid the names that users' pickles hold, wherever the code moves.

A pickled module names each class and function that it holds, such as a `bt.gelu`, by that one's `__module__`.
"""

import inspect
import sys
from typing import Any

# The modules in which release 0.1.0 had what the package exports. Now each is the package itself. No public function is
# pickled under the name of its own module any more, so moving one adds nothing here.
_MOVED_IN_0_1_0 = (
    "ops.activation ops.attention ops.binary ops.causal_conv ops.codec ops.conv ops.copies ops.decode ops.deform "
    "ops.delta ops.diffusion ops.draw ops.elementwise ops.layouts ops.linear ops.lora ops.loss ops.lstm ops.maps "
    "ops.modulated ops.multihead ops.norm ops.optim ops.quant ops.reduce ops.resize ops.rope ops.rows ops.sampling "
    "ops.schedulers ops.spectral ops.standardise ops.stylegan ops.vocoder ops.windows _info _tracing _user_ops"
)


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    """0.1.0 made this the `save_pretrained` of a model from `load_gguf`."""
    raise NotImplementedError(
        "save_pretrained: this model was pickled by a release that could not save it; run `del model.save_pretrained` "
        "and save it again"
    )


def keep_names_valid() -> None:
    """Call it once the package has all its exports."""
    name = __name__.rpartition(".")[0]
    package = sys.modules[name]
    for export, value in vars(package).items():
        if inspect.isfunction(value) and not export.startswith("_"):
            value.__module__ = name
    for module in _MOVED_IN_0_1_0.split():
        sys.modules[f"{name}.{module}"] = package
    vars(package.integrations._gguf)["_refuse_to_save"] = _refuse_to_save
