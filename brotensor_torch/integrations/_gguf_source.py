"""Finds a GGUF file: by its path, in a folder, or on the Hugging Face Hub."""

import os
from pathlib import Path

from .._gguf.reader import shard_names


def locate(caller: str, path: str | os.PathLike[str], gguf_file: str | None, revision: str | None) -> Path:
    """It also makes sure of transformers, which every caller needs."""
    try:
        from transformers import PreTrainedConfig  # noqa: F401
    except ImportError as error:
        raise ImportError(f"brotensor::{caller} needs transformers 5: {error}") from error

    if gguf_file is not None and os.path.isfile(path):
        raise ValueError(
            f"brotensor::{caller}: with gguf_file, path must be a folder or a Hub name, got the file {path}"
        )
    if gguf_file is None or os.path.isdir(path):
        if revision is not None:
            raise ValueError(
                f"brotensor::{caller}: revision needs a Hub name and gguf_file, got {revision!r} for {path}"
            )
        return Path(path, gguf_file or "")

    from huggingface_hub import hf_hub_download

    shards = shard_names(gguf_file) or [gguf_file]
    downloaded = [hf_hub_download(os.fspath(path), name, revision=revision) for name in shards]
    return Path(downloaded[0])
