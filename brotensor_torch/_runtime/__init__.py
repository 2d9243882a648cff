"""What every op needs from torch. It imports nothing of the package but `_build`."""

VERSION = "0.1.0"
