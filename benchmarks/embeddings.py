"""`python -m benchmarks.embeddings`: all-MiniLM-L6-v2, patched, beside ONNX Runtime and OpenVINO.

The peers run the published ONNX exports, in float32 and with int8 weights and activations. OpenVINO is not among the
project's requirements: `pip install openvino`.
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import brotensor_torch as bt

from . import machines
from .__main__ import HEADER, row
from .patched import quiet_transformers
from .timing import OURS, Result, interleave, summarise

MODEL, EXPORTS = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
Batch = dict[str, Tensor]


def _batches() -> dict[str, Batch]:
    tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(MODEL)
    text = (Path(__file__).parent.parent / "tests/prose.txt").read_text(encoding="utf-8") * 4
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]

    def padded(lengths: list[int]) -> Batch:
        rows = [
            [tokenizer.cls_token_id, *tokens[50 * i :][: n - 2], tokenizer.sep_token_id] for i, n in enumerate(lengths)
        ]
        batch = dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))
        return batch | {"token_type_ids": torch.zeros_like(batch["input_ids"])}

    lengths = [20 + i * 108 // 15 for i in range(16)]
    return {"16 sentences of 20 to 128 tokens, skip_padding": padded(lengths), "one query of 14 tokens": padded([14])}


def _peers(int8: bool, threads: int) -> dict[str, Callable[[Any], Any]]:
    import onnxruntime
    import openvino
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(EXPORTS, "onnx/model_quantized.onnx" if int8 else "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would spin on through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return {
        "ONNX Runtime": lambda arrays: session.run(None, arrays)[0],
        "OpenVINO": lambda arrays: request.infer(arrays)[0],
    }


def _pooled(hidden: Any, batch: Batch) -> Tensor:
    return (torch.as_tensor(hidden) * batch["attention_mask"][..., None]).sum(1)


@torch.inference_mode()
def run(int8: bool, threads: int, rounds: int) -> Iterator[Result]:
    exact, model = (quiet_transformers().AutoModel.from_pretrained(MODEL, add_pooling_layer=False) for _ in range(2))
    if int8:
        bt.quantize_(model, "int8", int8_activations=True, skip="embeddings")
    bt.patch(model, skip_padding=True)
    peers = _peers(int8, threads)
    for case, batch in _batches().items():
        arrays = {name: t.numpy() for name, t in batch.items()}
        calls: dict[str, Callable[[], Any]] = {OURS: lambda batch=batch: model(**batch)[0]}
        calls |= {name: lambda peer=peer, arrays=arrays: peer(arrays) for name, peer in peers.items()}
        wanted = _pooled(exact(**batch)[0], batch)
        cosines = {name: torch.cosine_similarity(_pooled(call(), batch), wanted).mean() for name, call in calls.items()}
        if min(cosines.values()) < (0.9 if int8 else 0.99999):
            raise AssertionError(f"the embeddings are not the model's: their cosines are {cosines}")
        result = summarise("patch", case, "all-MiniLM-L6-v2", model.dtype, interleave(calls, model.device, rounds), 0)
        if int8:
            result.case += f", int8; cosine of {cosines[OURS]:.3f} for {cosines[result.peer]:.3f}"
        yield result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    machines.add_option(parser)
    args = parser.parse_args()
    if args.rounds < 2 or args.threads < 1:
        parser.error(f"--rounds must be at least 2 and --threads at least 1, got {args.rounds} and {args.threads}")
    torch.set_num_threads(args.threads)
    print(HEADER)
    for int8 in (False, True):
        for result in run(int8, args.threads, args.rounds):
            print(row(result), flush=True)
            machines.publish(args.machine, "cases", [dataclasses.asdict(result)])


if __name__ == "__main__":
    main()
