"""Our ops under `torch.func` and forward-mode differentiation.

An op that has a gradient runs as its reference, which every transform can follow. Those in a family's `transforms.py`
keep their kernels instead, but for forward mode. Any other op is looped over by `vmap`, and refuses a derivative.
"""
