"""Fused PyTorch ops with CPU, CUDA and MPS kernels, gradients and torch.compile support.

The public interface is `torch.ops.brotensor` and what this module, `nn`, `optim`, `distributed` and the modules of
`compat` export, less names with an underscore first.
"""

from . import _compile_cache, _dtensor, _flops, _library
from . import nn as nn
from . import optim as optim
from ._gguf import GGUFError as GGUFError
from ._gguf import GGUFFile as GGUFFile
from ._gguf import PackedTensor as PackedTensor
from ._gguf import read_gguf as read_gguf
from ._info import OpInfo as OpInfo
from ._info import op_info as op_info
from ._tracing import set_decompositions as set_decompositions
from ._user_ops import BinaryOpConfig as BinaryOpConfig
from ._user_ops import register_binary_op as register_binary_op
from .integrations import _quantizers
from .integrations._gguf import load_gguf as load_gguf
from .integrations._patch import PatchReport as PatchReport
from .integrations._patch import patch as patch
from .integrations._patch import unpatch as unpatch
from .integrations._quantization_config import BrotensorConfig as BrotensorConfig
from .nn._quantize import quantize_ as quantize_
from .ops.activation import *  # noqa: F403
from .ops.attention import *  # noqa: F403
from .ops.binary import *  # noqa: F403
from .ops.causal_conv import *  # noqa: F403
from .ops.codec import *  # noqa: F403
from .ops.conv import *  # noqa: F403
from .ops.copies import *  # noqa: F403
from .ops.decode import *  # noqa: F403
from .ops.deform import *  # noqa: F403
from .ops.delta import *  # noqa: F403
from .ops.diffusion import *  # noqa: F403
from .ops.draw import *  # noqa: F403
from .ops.elementwise import *  # noqa: F403
from .ops.layouts import *  # noqa: F403
from .ops.linear import *  # noqa: F403
from .ops.lora import *  # noqa: F403
from .ops.loss import *  # noqa: F403
from .ops.lstm import *  # noqa: F403
from .ops.maps import *  # noqa: F403
from .ops.modulated import *  # noqa: F403
from .ops.multihead import *  # noqa: F403
from .ops.norm import *  # noqa: F403
from .ops.optim import *  # noqa: F403
from .ops.quant import *  # noqa: F403
from .ops.reduce import *  # noqa: F403
from .ops.resize import *  # noqa: F403
from .ops.rope import *  # noqa: F403
from .ops.rows import *  # noqa: F403
from .ops.sampling import *  # noqa: F403
from .ops.schedulers import *  # noqa: F403
from .ops.spectral import *  # noqa: F403
from .ops.standardise import *  # noqa: F403
from .ops.stylegan import *  # noqa: F403
from .ops.vocoder import *  # noqa: F403
from .ops.windows import *  # noqa: F403

_dtensor.enrol(_library.all_ops())
_flops.enrol()
_quantizers.enrol()

__version__ = "0.1.0"
_compile_cache.mark_compiler_caches("version", __version__)
