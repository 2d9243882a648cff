"""Fused PyTorch ops with CPU, CUDA and MPS kernels, gradients and torch.compile support.

The public interface is `torch.ops.brotensor` and what this module, `nn`, `optim`, `distributed` and the modules of
`compat` export, less names with an underscore first.
"""

from . import _pickles, _runtime
from . import nn as nn
from . import optim as optim
from ._gguf import GGUFError as GGUFError
from ._gguf import GGUFFile as GGUFFile
from ._gguf import PackedTensor as PackedTensor
from ._gguf import read_gguf as read_gguf
from ._ops.attention.decode import *  # noqa: F403
from ._ops.attention.flash import *  # noqa: F403
from ._ops.attention.maps import *  # noqa: F403
from ._ops.attention.merge import *  # noqa: F403
from ._ops.attention.multihead import *  # noqa: F403
from ._ops.audio.codec import *  # noqa: F403
from ._ops.audio.spectral import *  # noqa: F403
from ._ops.audio.vocoder import *  # noqa: F403
from ._ops.conv.conv import *  # noqa: F403
from ._ops.conv.deform import *  # noqa: F403
from ._ops.diffusion.conditioning import *  # noqa: F403
from ._ops.diffusion.schedulers import *  # noqa: F403
from ._ops.image.layouts import *  # noqa: F403
from ._ops.image.resize import *  # noqa: F403
from ._ops.image.windows import *  # noqa: F403
from ._ops.indexing.copies import *  # noqa: F403
from ._ops.indexing.reduce import *  # noqa: F403
from ._ops.indexing.rows import *  # noqa: F403
from ._ops.linear.experts import *  # noqa: F403
from ._ops.linear.fused_linear import *  # noqa: F403
from ._ops.linear.linear import *  # noqa: F403
from ._ops.linear.lora import *  # noqa: F403
from ._ops.loss.linear_xent import *  # noqa: F403
from ._ops.loss.loss import *  # noqa: F403
from ._ops.norm.channel_norm import *  # noqa: F403
from ._ops.norm.gated_rms_norm import *  # noqa: F403
from ._ops.norm.layer_norm import *  # noqa: F403
from ._ops.norm.rms_norm import *  # noqa: F403
from ._ops.optim.steps import *  # noqa: F403
from ._ops.pointwise.activation import *  # noqa: F403
from ._ops.pointwise.binary import *  # noqa: F403
from ._ops.pointwise.elementwise import *  # noqa: F403
from ._ops.pointwise.user import BinaryOpConfig as BinaryOpConfig
from ._ops.pointwise.user import register_binary_op as register_binary_op
from ._ops.quant.quant import *  # noqa: F403
from ._ops.random.draw import *  # noqa: F403
from ._ops.random.sampling import *  # noqa: F403
from ._ops.recurrent.causal_conv import *  # noqa: F403
from ._ops.recurrent.delta import *  # noqa: F403
from ._ops.recurrent.lstm import *  # noqa: F403
from ._ops.recurrent.scan import *  # noqa: F403
from ._ops.rope.rope import *  # noqa: F403
from ._ops.stylegan.filters import *  # noqa: F403
from ._ops.stylegan.modulated import *  # noqa: F403
from ._runtime import compile_cache as _compile_cache
from ._runtime.info import OpInfo as OpInfo
from ._runtime.info import op_info as op_info
from ._runtime.tracing import set_decompositions as set_decompositions
from .integrations import _quantizers
from .integrations._gguf import load_gguf as load_gguf
from .integrations._gguf_tokenizer import load_gguf_tokenizer as load_gguf_tokenizer
from .integrations._patch import PatchReport as PatchReport
from .integrations._patch import patch as patch
from .integrations._patch import unpatch as unpatch
from .integrations._quantization_config import BrotensorConfig as BrotensorConfig
from .nn._quantize import quantize_ as quantize_

_quantizers.enrol()
_pickles.keep_names_valid()

__version__ = _runtime.VERSION
_compile_cache.mark_compiler_caches("version", __version__)
