"""`python -m benchmarks.gguf_quality FILE [--source F16_FILE]`: what a GGUF file costs in memory and accuracy."""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F

import brotensor_torch as bt
from brotensor_torch._ops.quant.formats import TUNED_FORMATS

from . import models  # noqa: F401  (puts examples/ on the path)
from .resident import resident_bytes

CPU = torch.device("cpu")


def resident(field: str) -> float:
    """In MB."""
    return resident_bytes(field) / 1e6


@torch.inference_mode()
def main() -> None:
    import gguf
    import llama
    import llama_gguf

    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_quality", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--source", type=Path, help="the file that it was quantised from, to compare quantisers")
    parser.add_argument("--peer", action="store_true", help="also give llama.cpp's perplexity; needs llama-cpp-python")
    args = parser.parse_args()

    began = time.perf_counter()
    file = bt.read_gguf(args.file)
    print(f"opening: {time.perf_counter() - began:.2f} s")
    text = (Path(__file__).parent.parent / "tests/prose.txt").read_text(encoding="utf-8")
    tokens = (tokenizer := llama_gguf.tokenizer(file.metadata))(text)["input_ids"]
    before, model = resident("VmRSS"), llama_gguf.load(file, torch.float32, CPU, int8_activations=True)
    reply = tokenizer.decode(list(llama.generate(model, tokens[:256], 64, temperature=0.0)))
    cache = sum(k.nbytes + v.nbytes for k, v in model.new_cache(256 + 64)) / 1e6
    print(
        f"generating {len(reply)} characters: {resident('VmHWM') - before:.0f} MB, "
        f"for a file of {args.file.stat().st_size / 1e6:.0f} and a cache of {cache:.0f}"
    )

    packed = {name: t for name, t in file.tensors.items() if isinstance(t, bt.PackedTensor)}
    floats = {
        name: torch.from_numpy(gguf.dequantize(t.blocks.numpy(), gguf.GGMLQuantizationType[t.qtype]))
        for name, t in packed.items()
    }
    print(
        "equal to the gguf package:",
        all(torch.equal(bt.gguf_dequantize(*t), floats[name]) for name, t in packed.items()),
    )
    ids, expanded = torch.tensor([tokens]), bt.GGUFFile(file.metadata, file.tensors | floats)
    for name, source, integers in (
        ("expanded", expanded, False),
        ("exact", file, False),
        ("int8 activations", file, True),
    ):
        model = llama_gguf.load(source, torch.float32, CPU, integers)
        logits = model.project(model.hidden(ids, torch.tensor([0]), model.new_cache(len(tokens))), model.head)
        print(f"perplexity of {len(tokens)} tokens, {name}: {F.cross_entropy(logits[0, :-1], ids[0, 1:]).exp():.4f}")

    if args.peer:
        import llama_cpp

        peer = llama_cpp.Llama(
            str(args.file), n_ctx=512, n_threads=torch.get_num_threads(), logits_all=True, verbose=False
        )
        peer.eval(tokens)
        logits = torch.from_numpy(peer.scores[: len(tokens) - 1])
        print(f"perplexity of {len(tokens)} tokens, llama.cpp: {F.cross_entropy(logits, ids[0, 1:]).exp():.4f}")

    if args.source:
        originals, sums = bt.read_gguf(args.source).tensors, defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
        for name, t in packed.items():
            if t.qtype not in TUNED_FORMATS:
                continue
            weight = originals[name].float()
            ours = bt.gguf_dequantize(bt.gguf_quantize(weight, t.qtype), t.qtype)
            sums[t.qtype] += torch.stack(
                [part.square().sum() for part in (ours - weight, floats[name] - weight, weight)]
            )
        for qtype, total in sorted(sums.items()):
            ours, theirs, size = total.sqrt().tolist()
            print(f"{qtype}: a relative RMS error of {ours / size:.5f}, {ours / theirs:.4f} times the file's")


if __name__ == "__main__":
    main()
