import copy
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import train

import brotensor_torch as bt
from brotensor_torch._ops.attention.flash_cases import sdpa
from brotensor_torch._ops.rope.reference import rope

PLAIN = SimpleNamespace(
    linear=F.linear,
    rms_norm=lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-6),
    add_rms_norm=lambda x, other, gain: (F.rms_norm(x + other, gain.shape, gain, 1e-6), x + other),
    layer_norm=lambda x: F.layer_norm(x, x.shape[-1:]),
    flash_attention=sdpa,
    rope=rope,
    swiglu=lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    embedding_lookup=lambda table, indices: F.embedding(indices, table),
    softmax_xent=lambda logits, target: F.cross_entropy(logits.mT, target, reduction="none"),
    sum_rows=torch.sum,
    add=torch.add,
    div=torch.div,
)


def test_the_loss_follows_a_plain_twins_for_200_steps():
    windows = torch.tensor(list((Path(__file__).parents[1] / "prose.txt").read_bytes())).unfold(0, 33, 1)
    batches, ours = windows[torch.randint(len(windows), (200, 8))], train.Transformer(32, 2, 2, PLAIN)
    other, ours.ops = copy.deepcopy(ours), bt
    found = torch.tensor(list(train.train(ours, bt.optim.AdamW(ours.parameters()), batches, 5e-3)))
    expected = torch.tensor(list(train.train(other, torch.optim.AdamW(other.parameters()), batches, 5e-3)))
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0)
    assert found[-1] < found[0] / 2


def test_the_command_trains_in_one_graph_under_autocast_and_plots(tmp_path, capsys):
    sizes = [
        "--steps",
        "30",
        "--batch",
        "4",
        "--tokens",
        "16",
        "--width",
        "16",
        "--heads",
        "2",
        "--layers",
        "1",
        "--learning-rate",
        "0.03",
    ]
    train.main([*sizes, "--plot", str(tmp_path / "loss.png")])
    first, last = map(float, re.findall(r"([\d.]+) at", capsys.readouterr().out))
    assert last < first - 1
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flags", ["--steps 0", "--width 30", "--plot loss.txt", "--learning-rate nan"])
def test_a_bad_flag_is_named(flags, capsys):
    with pytest.raises(SystemExit):
        train.main(flags.split())
    assert f"error: {flags.split()[0]} must" in capsys.readouterr().err
