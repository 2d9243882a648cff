"""Fused PyTorch ops with CPU, CUDA and MPS kernels, gradients and torch.compile support.

The public interface is `torch.ops.brotensor` and the functions of this module, less what starts with an underscore.
"""

from .ops.activation import *  # noqa: F403
from .ops.attention import *  # noqa: F403
from .ops.linear import *  # noqa: F403
from .ops.norm import *  # noqa: F403
from .ops.rope import *  # noqa: F403
from .ops.rows import *  # noqa: F403
from .ops.sampling import *  # noqa: F403

__version__ = "0.1.0"
