"""The ops, in a folder for each family. Import their functions from the package itself.

A family's `<kernel>.py` has functions, gradients and a record for each op. Its `reference.py`, `sharding.py` and
`<kernel>_cases.py` are imported only when they are needed.
"""
