"""Packed products with int8 activations, beside ONNX Runtime's. A call multiplies by several weights in turn."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import brotensor_torch as bt

from .roofline import least_seconds
from .timing import OURS, Result, interleave, summarise

PEER = "ONNX Runtime"
SIZE, WEIGHTS = 4096, 16  # 150 MB at four bits, which no cache holds


def _session(nodes: list[Any], constants: dict[str, Tensor], inputs: dict[str, Tensor]) -> Callable[[], list[Any]]:
    """All the products are one run, with the weights packed beforehand, and its threads spin until the run ends.

    Only the last result is kept, so the others reuse their memory, as ours do.
    """
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        nodes,
        "products",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in inputs.items()],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(t.numpy(), name) for name, t in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return functools.partial(session.run, None, {name: x.numpy() for name, x in inputs.items()})


def _agree(ours: Tensor, theirs: Any, tolerance: float) -> None:
    error = (ours - torch.from_numpy(theirs)).norm() / ours.norm()
    assert error < tolerance, f"{PEER}'s result differs by {error:.3f}"


def _four_bits(qtype: str, rows: int, device: torch.device, rounds: int) -> Result:
    """The peer has Q4_0's codes and scales, in its own layout."""
    from onnx import helper

    weight, x = torch.randn(SIZE, SIZE) / 64, torch.randn(rows, SIZE)
    first = bt.gguf_quantize(weight, qtype)
    packed = [first.roll(i, 0) for i in range(WEIGHTS)]
    blocks = bt.gguf_quantize(weight, "Q4_0").view(SIZE, -1, 18)
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
    parts = {
        "codes": codes[..., ::2] | codes[..., 1::2] << 4,
        "scales": blocks[..., :2].view(torch.half)[..., 0].float(),
    }
    facts = {"domain": "com.microsoft", "K": SIZE, "N": SIZE, "bits": 4, "block_size": 32, "accuracy_level": 4}
    theirs = _session(
        [helper.make_node("MatMulNBits", ["x", f"codes{i}", f"scales{i}"], [f"y{i}"], **facts) for i in range(WEIGHTS)],
        {f"{name}{i}": t.roll(i, 0) for i in range(WEIGHTS) for name, t in parts.items()},
        {"x": x},
    )

    def ours() -> Tensor:
        for blocks in packed:
            y = bt.gguf_linear(x, blocks, qtype, None, True)
        return y

    _agree(ours(), theirs()[-1], 0.02 if qtype == "Q4_0" else 0.15)
    least = least_seconds(WEIGHTS * first.nbytes, 2 * WEIGHTS * rows * SIZE**2, torch.int8, device)
    case = f"{rows}×{SIZE} by {WEIGHTS} of {SIZE}×{SIZE} in {qtype}, beside MatMulNBits"
    times = interleave({OURS: ours, PEER: theirs}, device, rounds)
    return summarise("gguf_linear", case, "Llama-3-8B", torch.float32, times, least)


def _eight_bits(rows: int, device: torch.device, rounds: int) -> Result:
    """The peer is the node into which it fuses what its dynamic quantisation writes."""
    from onnx import helper

    shapes = 6 * [*4 * [(384, 384)], (1536, 384), (384, 1536)]
    inputs = {f"x{depth}": torch.randn(rows, depth) for depth in (384, 1536)}
    layers = [(*bt.quantize_int8(torch.randn(shape)), torch.randn(shape[0])) for shape in shapes]
    nodes, constants = [], {}
    for i, (codes, scales, bias) in enumerate(layers):
        constants |= {f"codes{i}": codes.T.contiguous(), f"scales{i}": scales, f"bias{i}": bias}
        names = [f"x{codes.shape[1]}", f"codes{i}", f"scales{i}", "", f"bias{i}"]
        nodes.append(helper.make_node("DynamicQuantizeMatMul", names, [f"y{i}"], domain="com.microsoft"))
    theirs = _session(nodes, constants, inputs)
    calls = [(inputs[f"x{layer[0].shape[1]}"], *layer, True) for layer in layers]

    def ours() -> Tensor:
        for call in calls:
            y = bt.linear_int8w(*call)
        return y

    _agree(ours(), theirs()[-1], 0.15)  # without VNNI, its sums saturate
    values = sum(layer[0].numel() for layer in layers)
    case = f"{rows} rows by all 36 weights, int8 activations, beside MatMulInteger"
    times = interleave({OURS: ours, PEER: theirs}, device, rounds)
    least = least_seconds(values, 2 * rows * values, torch.int8, device)
    return summarise("linear_int8w", case, "MiniLM-L6", torch.float32, times, least)


CASES: dict[str, Callable[[torch.device, int], Result]] = {
    **{
        f"quant beside ONNX Runtime {qtype} rows={rows}": functools.partial(_four_bits, qtype, rows)
        for qtype in ("Q4_0", "Q4_K")
        for rows in (1, 4, 8, 16, 32, 256)
    },
    **{f"quant beside ONNX Runtime int8 rows={rows}": functools.partial(_eight_bits, rows) for rows in (14, 2048)},
}
