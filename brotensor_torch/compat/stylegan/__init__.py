"""The three op modules that StyleGAN2-ADA's and StyleGAN3's networks import from `torch_utils.ops`, on every device.

Nothing is compiled at first use. `impl="cuda"`, the default, runs our kernel for the tensor's device, and `impl="ref"`
runs plain PyTorch.
"""

from . import bias_act as bias_act
from . import filtered_lrelu as filtered_lrelu
from . import upfirdn2d as upfirdn2d
