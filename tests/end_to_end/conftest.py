import itertools

import pytest
import torch


@pytest.fixture(scope="session")
def packed(smollm2, tmp_path_factory):
    """SmolLM2 in a file, about as the Q4_K_M recipe has it, and the same weights in transformers."""
    # `make gpu-report` collects this folder where these may be missing.
    import transformers

    from tests.support.gguf_files import write_model

    expanded = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    path, wide = tmp_path_factory.mktemp("gguf") / "smollm2.gguf", itertools.cycle(["Q4_K", "Q6_K"])
    write_model(
        path, expanded, lambda name: next(wide) if "down" in name else "Q8_0" if "embed" in name else "Q5_0", smollm2
    )
    return path, expanded
