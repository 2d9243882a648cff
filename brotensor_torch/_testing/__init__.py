"""The op table, and how an op is held against its reference. `python -m brotensor_torch check` uses it too."""
