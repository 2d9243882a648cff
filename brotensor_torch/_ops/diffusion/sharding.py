"""How diffusion's ops may be split. `Rule` explains the notation."""

from ..._runtime.sharding.plan import Rule, composed, fixed

RULES = {
    "modulate": fixed("bld", x="bld", scale="bd", shift="bd"),
    "broadcast_mul": fixed("bld", x="bld", gate="bd"),
    "resblock": lambda call: [Rule({"x": "n~", "time_shift": "n_"}, ("n~",), local=composed)],
}
