"""The packed formats that have kernels."""

from typing import NamedTuple


class Format(NamedTuple):
    code: int  # GGUF's number for the type
    values: int  # in a block
    bytes: int


# These have products of their own, and gguf_quantize writes them.
TUNED_FORMATS = {
    "Q4_0": Format(2, 32, 18),
    "Q4_1": Format(3, 32, 20),
    "Q5_0": Format(6, 32, 22),
    "Q5_1": Format(7, 32, 24),
    "Q8_0": Format(8, 32, 34),
    "Q2_K": Format(10, 256, 84),
    "Q3_K": Format(11, 256, 110),
    "Q4_K": Format(12, 256, 144),
    "Q5_K": Format(13, 256, 176),
    "Q6_K": Format(14, 256, 210),
    "IQ4_NL": Format(20, 32, 18),
    "IQ4_XS": Format(23, 256, 136),
    "MXFP4": Format(39, 32, 17),
}

BLOCK_FORMATS = TUNED_FORMATS | {
    "IQ1_S": Format(19, 256, 50),
    "IQ1_M": Format(29, 256, 56),
    "IQ2_XXS": Format(16, 256, 66),
    "IQ2_XS": Format(17, 256, 74),
    "IQ2_S": Format(22, 256, 82),
    "IQ3_XXS": Format(18, 256, 98),
    "IQ3_S": Format(21, 256, 110),
    "TQ1_0": Format(34, 256, 54),
    "TQ2_0": Format(35, 256, 66),
    "NVFP4": Format(40, 64, 36),
}

FORMATS = BLOCK_FORMATS | {"int8": Format(24, 1, 1)}

# What can be made from floats.
WRITABLE = (*TUNED_FORMATS, "int8")
