"""How the norms may be split. `Rule` explains the notation."""

from ..._runtime.sharding.plan import fixed

RULES = {
    **dict.fromkeys(("rms_norm", "layer_norm", "l2_norm", "pixel_norm"), fixed("*_", x="*_")),
    "gated_rms_norm": fixed("*_", x="*_", gate="*_"),
    "add_rms_norm": fixed("*_", "*_", x="*_", residual="*_"),
    **dict.fromkeys(("group_norm", "l2_normalize_nchw"), fixed("n~", x="n~")),
    "batch_norm": fixed("_c~", "c", "c", x="_c~", weight="c", bias="c"),
    "batch_norm_inference": fixed("nc~", x="nc~", mean="c", var="c", weight="c", bias="c"),
}
