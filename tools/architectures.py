"""Writes docs/architectures.md, in a few minutes.

It runs the slow test that builds each of transformers' architectures tiny, and compares it, patched, with eager.
"""

import ast
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import transformers

ROOT = Path(__file__).resolve().parent.parent
PAGE, SWEEP = ROOT / "docs/architectures.md", "tests/end_to_end/test_patch_architectures.py"
# By the heading of a row, what the report of `patch` says.
GAINS = {
    "[a fused step](models.md#the-fused-step)": ["qkv_rope_append"],
    "`moe_experts`": ["moe_experts"],
    "a scan, the delta rule or `causal_conv1d`": ["causal_conv1d", "_scan", "delta_rule"],
    "[fused encoder layers](models.md#encoders)": ["encoder layer"],
    "our attention": ["flash_attention", "rel_pos_attention"],
    "norms, rotary embeddings or fused MLPs": ["rms_norm", "rope_apply", "gated unit", "its activation"],
    "torch's own layers and the loss alone": [""],
}


def sweep() -> dict[str, set[str]]:
    """By model type, the ops that it was put on. It raises unless all agree with eager."""
    with tempfile.TemporaryDirectory() as folder:
        options = "-q", "-nlogical", "-mslow or not slow", "-ojunit_family=xunit1", f"--junitxml={folder}/r.xml"
        subprocess.run([sys.executable, "-m", "pytest", *options, SWEEP], cwd=ROOT, check=True)
        cases = ElementTree.parse(f"{folder}/r.xml").iter("testcase")
    found: dict[str, set[str]] = {}
    for case in cases:
        for swapped in case.iterfind("properties/property[@name='swapped']"):
            name = case.attrib["name"].partition("-")[2].removesuffix("]")
            found.setdefault(name, set()).update(ast.literal_eval(swapped.attrib["value"]))
    return found


def page(found: dict[str, set[str]]) -> str:
    rows: dict[str, list[str]] = {heading: [] for heading in GAINS}
    for name, swapped in sorted(found.items()):
        text = " ".join(swapped)
        rows[next(heading for heading, words in GAINS.items() if any(word in text for word in words))].append(name)
    lines = [
        "# What `patch` gives each architecture",
        "",
        f"`python -m tools.architectures` writes this page. It builds {len(found)} model types of transformers "
        f"{transformers.__version__} tiny,",
        "and checks each, patched, against its eager self: logits with and without padding, gradients, and cached",
        "generation. A type stands in the first row that holds for it, and most also have what the rows below name.",
        "Any other model is [recognised in the same way](models.md#what-is-recognised).",
        "",
        "| it gets | count | model types |",
        "|---|---|---|",
        *(f"| {heading} | {len(names)} | {', '.join(names)} |" for heading, names in rows.items()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(sweep()), encoding="utf-8")
