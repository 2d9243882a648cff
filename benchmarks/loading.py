"""`python -m benchmarks.loading`: the peak of memory while `from_pretrained` packs a bfloat16 checkpoint. Linux only.

The checkpoint has Llama-3.2-1B's shapes and random values. It is written to a temporary folder, and takes 2.5 GB.
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import brotensor_torch as bt

from .resident import resident_bytes

LLAMA_1B = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
SECONDS_BETWEEN_SAMPLES = 0.001


class Bytes(NamedTuple):
    peak: int
    packed: int
    largest: int  # tensor of the checkpoint
    checkpoint: int


def write_checkpoint(folder: Path, sizes: dict[str, int]) -> list[int]:
    """Returns the size of each tensor."""
    config = LlamaConfig(**sizes, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in LlamaForCausalLM(config).named_parameters()}
    values = torch.empty(max(shape.numel() for shape in shapes.values()), dtype=torch.bfloat16).uniform_(-0.05, 0.05)
    tensors = {name: values[: shape.numel()].view(shape).clone() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return [t.nbytes for t in tensors.values()]


def _load(folder: Path, qtype: str) -> tuple[int, int]:
    """The most anonymous memory that loading adds, which leaves out mapped files, and the model's size."""
    before = peak = resident_bytes("RssAnon")
    done = threading.Event()

    def sample() -> None:
        nonlocal peak
        while not done.is_set():
            peak = max(peak, resident_bytes("RssAnon"))
            time.sleep(SECONDS_BETWEEN_SAMPLES)

    (sampler := threading.Thread(target=sample)).start()
    try:
        model = LlamaForCausalLM.from_pretrained(folder, quantization_config=bt.BrotensorConfig(qtype))
    finally:
        done.set()
        sampler.join()
    return max(peak, resident_bytes("RssAnon")) - before, model.get_memory_footprint()


def measure(qtype: str, sizes: dict[str, int] = LLAMA_1B) -> Bytes:
    """It loads in a new process, whose heap has no freed memory to reuse."""
    with tempfile.TemporaryDirectory() as folder:
        tensors = write_checkpoint(Path(folder), sizes)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return Bytes(*process.submit(_load, Path(folder), qtype).result(), max(tensors), sum(tensors))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--qtype", default="Q4_K", help="(default: %(default)s)")
    qtype = parser.parse_args().qtype
    try:
        bt.BrotensorConfig(qtype)
    except ValueError as error:
        parser.error(str(error))
    found = measure(qtype)
    print(
        "| checkpoint | its largest tensor | packed model | peak | packed model and twice that tensor |\n"
        + "|---" * 5
        + "|"
    )
    figures = found.checkpoint, found.largest, found.packed, found.peak, found.packed + 2 * found.largest
    print("|", " | ".join(f"{figure / 1e6:,.0f} MB" for figure in figures), "|")


if __name__ == "__main__":
    main()
