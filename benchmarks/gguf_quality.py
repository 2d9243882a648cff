"""`python -m benchmarks.gguf_quality FILE [--source F16_FILE]`: what a GGUF file costs in memory and accuracy."""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F

import brotensor_torch as bt
from brotensor_torch._ops.quant.formats import TUNED_FORMATS
from brotensor_torch.nn._packed import unpack_all_

from .resident import resident_bytes


def resident(field: str) -> float:
    """In MB."""
    return resident_bytes(field) / 1e6


@torch.inference_mode()
def main() -> None:
    import gguf
    import transformers

    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_quality", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--source", type=Path, help="the file that it was quantised from, to compare quantisers")
    parser.add_argument("--peer", action="store_true", help="also give llama.cpp's perplexity; needs llama-cpp-python")
    args = parser.parse_args()

    began = time.perf_counter()
    file = bt.read_gguf(args.file)
    print(f"opening: {time.perf_counter() - began:.2f} s")
    text = (Path(__file__).parent.parent / "tests/prose.txt").read_text(encoding="utf-8")
    tokens = (tokenizer := bt.load_gguf_tokenizer(args.file))(text)["input_ids"]
    ids = torch.tensor([tokens])
    transformers.AutoModelForCausalLM.from_config  # noqa: B018  (imported, so that this is not counted)
    before, model = resident("VmRSS"), bt.load_gguf(args.file, int8_activations=True)
    out = model.generate(
        ids[:, :256], max_new_tokens=64, do_sample=False, eos_token_id=None, return_dict_in_generate=True
    )
    reply = tokenizer.decode(out.sequences[0, 256:])
    cache = sum(layer.keys.nbytes + layer.values.nbytes for layer in out.past_key_values.layers) / 1e6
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
    models = {"expanded": bt.load_gguf(args.file), "exact": bt.load_gguf(args.file), "int8 activations": model}
    unpack_all_(models["expanded"])
    for name, each in models.items():
        print(f"perplexity of {len(tokens)} tokens, {name}: {each(ids, labels=ids).loss.exp():.4f}")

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
