"""torch's ColwiseParallel and RowwiseParallel know only how to split a float weight. These split our layers too."""

from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_module, distribute_tensor, parallel

from .._ops.quant.formats import FORMATS
from ..nn import LoRALinear, PackedEmbedding, PackedLinear

_OURS = (LoRALinear, PackedEmbedding, PackedLinear)

# For each tensor of a layer, the dimension that holds its output features, and the one that holds its input's.
_OUTPUTS = {"weight": 0, "packed": 0, "scales": 0, "bias": 0, "up": 0}
_INPUTS = {"weight": 1, "packed": 1, "down": 1}


def _check_blocks(style: Any, module: torch.nn.Module, ranks: int) -> None:
    """Shards that cut through a block would have to be gathered at every call."""
    layer = module.base if isinstance(module, LoRALinear) else module
    if isinstance(layer, PackedLinear | PackedEmbedding):
        values, columns = FORMATS[layer.qtype].values, layer._columns
        if values > 1 and columns % (values * ranks):
            raise ValueError(
                f"{type(style).__name__}: {ranks} ranks cannot share rows of {columns} values in whole {layer.qtype} "
                f"blocks of {values}"
            )


def _distribute(style: Any, module: torch.nn.Module, mesh: DeviceMesh, dims: dict[str, int]) -> torch.nn.Module:
    if dims["packed"] == 1:
        _check_blocks(style, module, mesh.size())

    def partition(_: str, layer: torch.nn.Module, mesh: DeviceMesh) -> None:
        for name, t in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            placement: Placement = Shard(dims[name]) if name in dims else Replicate()
            new = distribute_tensor(t.detach(), mesh, [placement], src_data_rank=style.src_data_rank)
            setattr(layer, name, torch.nn.Parameter(new, t.requires_grad) if name in layer._parameters else new)

    before = partial(style._prepare_input_fn, style.input_layouts, style.desired_input_layouts)
    after = partial(style._prepare_output_fn, style.output_layouts, style.use_local_output)
    return distribute_module(module, mesh, partition, before, after)


class ColwiseParallel(parallel.ColwiseParallel):
    """torch's style, which splits the output features, also for `PackedLinear`, `PackedEmbedding` and `LoRALinear`.

    Each rank must get the same number of a `PackedEmbedding`'s blocks from each row.
    """

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if not isinstance(module, _OURS):
            return super()._apply(module, device_mesh)
        return _distribute(
            self, module, device_mesh, {"packed": 1} if isinstance(module, PackedEmbedding) else _OUTPUTS
        )


class RowwiseParallel(parallel.RowwiseParallel):
    """torch's style, which splits the input features or a table's entries, also for those three layers.

    Each rank must get the same number of a `PackedLinear`'s blocks from each row.
    """

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if not isinstance(module, _OURS):
            return super()._apply(module, device_mesh)
        is_table = isinstance(module, PackedEmbedding)
        self.desired_input_layouts = (Replicate() if is_table else Shard(-1),)
        return _distribute(self, module, device_mesh, {"packed": 0} if is_table else _INPUTS)
