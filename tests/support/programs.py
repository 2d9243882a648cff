"""Models and calls to export. `python -m tests.support.programs FILE` saves a program with every public op, for a release."""

import io
import sys
import zipfile

import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import brotensor_torch as bt
from brotensor_torch._testing.compare import typical
from brotensor_torch._testing.entry import Make
from tests.support.table import PUBLIC

BATCH, LENGTH = Dim("batch", max=8), Dim("length", min=2, max=64)


def weights(*shapes):
    return nn.ParameterList(torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes)


class Llama(nn.Module):
    dynamic = ({0: BATCH, 1: LENGTH},)

    def __init__(self):
        super().__init__()
        self.norm, self.weights = bt.nn.RMSNorm(32), weights((50, 32), (64, 32), (32, 32), (32,), (96, 32), (32, 48))
        self.cos, self.sin = (nn.Buffer(f(torch.randn(64, 4))) for f in (torch.cos, torch.sin))

    def inputs(self, batch, length):
        return (torch.randint(50, (batch, length)),)

    def forward(self, tokens):
        (entries, qkv, out, gain, up, down), length = self.weights, tokens.shape[1]
        x = bt.embedding_lookup(entries, tokens)
        q, k, v = bt.linear(self.norm(x), qkv).unflatten(2, (8, 8)).split([4, 2, 2], 2)
        q, k = (bt.rope_apply(t, self.cos[:length], self.sin[:length]) for t in (q, k))
        attended = bt.flash_attention(q, k, v, (tokens > 0)[:, None, None], causal=True, scale=0.3)
        normed, x = bt.add_rms_norm(bt.linear(attended.flatten(2), out), x, gain)
        logits = bt.linear(bt.add(x, bt.linear(bt.swiglu(bt.linear(normed, up)), down)), entries)
        return logits, bt.div(bt.softmax_xent(logits, tokens).sum(), length)


class Decode(nn.Module):
    """Packed layers, and caches and a length that the module keeps."""

    dynamic = ({1: Dim("new", max=16)}, None)

    def __init__(self):
        super().__init__()
        self.table = bt.nn.PackedEmbedding.from_float(nn.Embedding(50, 256), "Q6_K")
        self.qkv = bt.nn.PackedLinear.from_float(nn.Linear(256, 64), "Q4_K", int8_activations=True)
        self.head = bt.nn.LoRALinear(bt.nn.PackedLinear.from_float(nn.Linear(32, 50), "int8"), 2)
        self.k, self.v = (nn.Buffer(torch.zeros(2, 64, 2, 8)) for _ in "kv")
        self.length = nn.Buffer(torch.tensor([0, 3]))

    def inputs(self, batch, length):
        return torch.randint(50, (2, length)), torch.tensor([batch, 0])

    def forward(self, tokens, rng):
        q, k, v = self.qkv(self.table(tokens)).unflatten(2, (8, 8)).split([4, 2, 2], 2)
        bt.kv_cache_append(bt.rope(k, self.length), v, self.k, self.v, self.length)
        q = bt.rope(q, self.length)
        self.length.add_(tokens.shape[1])
        logits = self.head(bt.flash_attention_decode(q, self.k, self.v, self.length).flatten(2))
        return logits, bt.sample_logits(logits[:, -1], rng, 0.8, top_p=0.9)


class Recurrent(nn.Module):
    """The caller keeps the states."""

    dynamic = {0: BATCH, 1: LENGTH}, {0: BATCH}, {0: BATCH}

    def __init__(self):
        super().__init__()
        self.weights = weights((16, 4), (24, 16), (24, 6))

    def inputs(self, batch, length):
        return torch.randn(batch, length, 16), torch.randn(batch, 16, 3), torch.randn(batch, 2, 8, 8)

    def forward(self, x, recent, state):
        filters, *lstm = self.weights
        q = bt.causal_conv1d_update(x.mT, recent, filters, activation="silu").mT.unflatten(2, (2, 8))
        y = bt.gated_delta_rule_step(q, q, q, -q[..., 0].abs(), bt.sigmoid(q[..., 1]), state, l2norm_qk=True)
        return bt.lstm(y.flatten(2).transpose(0, 1), *lstm)


class Vision(nn.Module):
    dynamic = ({0: BATCH, 1: Dim.DYNAMIC, 2: Dim.DYNAMIC},)

    def __init__(self):
        super().__init__()
        self.weights, self.norm = (
            weights((8, 3, 3, 3), (8, 8, 3, 3), (8,), (8, 8)),
            bt.nn.GroupNorm(2, 8, activation="silu"),
        )
        self.batch_norm = bt.nn.BatchNorm2d(8)

    def inputs(self, batch, length):
        return (torch.randint(256, (batch, length + 9, 2 * length + 6, 3), dtype=torch.uint8),)

    def forward(self, images):
        stem, filters, vector, matrix = self.weights
        x = self.batch_norm(self.norm(bt.conv2d(bt.image_u8_to_nchw(images), stem, padding=1)))
        x = bt.max_pool2d(
            bt.resblock(x, vector, vector, filters, None, vector, vector, filters, vector, num_groups=2), 2
        )[0]
        tokens = bt.mha(bt.layer_norm(bt.nchw_to_sequence(x)), matrix, matrix, matrix, matrix, 2)
        x = bt.modulated_conv2d(bt.sequence_to_nchw(tokens, *x.shape[2:]), filters, tokens[:, 0], padding=1)
        return bt.interp2d(x, images.shape[1:3]), bt.adaptive_avg_pool2d(x, (2, x.shape[3]))


class Audio(nn.Module):
    dynamic = ({0: BATCH, 1: Dim.DYNAMIC},)

    def __init__(self):
        super().__init__()
        self.weights, self.window = weights((8, 17, 3), (20, 8)), nn.Buffer(torch.hann_window(32))
        self.snake = bt.nn.FilteredSnake(8)

    def inputs(self, batch, length):
        return (torch.randn(batch, 70 + 13 * length),)

    def forward(self, x):
        spectrum = bt.stft(x, self.window, 32, 8)
        features = self.snake(bt.conv1d(bt.complex_abs(spectrum), self.weights[0], padding=1))
        again = bt.istft(spectrum, self.window, 32, 8, length=x.shape[1])
        return again, bt.resample1d(features, x.shape[1]), bt.vq_encode(features.mT, self.weights[1].detach())


class Compositions(nn.Module):
    dynamic = {0: BATCH, 1: LENGTH}, {0: BATCH, 1: Dim("keys", min=2)}

    def __init__(self):
        super().__init__()
        self.weights, self.lora = weights(*[(16, 16)] * 4), bt.nn.LoRALinear(nn.Linear(16, 16), 2)

    def inputs(self, batch, length):
        return torch.randn(batch, length, 16), torch.randn(batch, 2 * length + 1, 16)

    def forward(self, x, context):
        (wq, wk, wv, wo), keep = self.weights, context[..., 0] > -1
        x, weights = bt.cross_attention_with_map(self.lora(x), context, wq, wk, wv, wo, 2, keep)
        k, v = bt.flash_attention_project_kv(context, wk, wv, 2)
        x = bt.flash_attention_q_with_kv_cached(bt.flash_attention_qkvo(x, None, wq, wk, wv, wo, 4), k, v, wq, wo)
        return x, weights, bt.flash_attention_windowed(k, k, v, 3, keep)


class Arguments(nn.Module):
    """The kinds of argument that are hardest to store: symbolic sizes and numbers, empty lists, and infinities."""

    dynamic = {0: BATCH, 1: LENGTH}, None

    def __init__(self):
        super().__init__()
        self.learnt = nn.Buffer(torch.randn(3, 4))

    def inputs(self, batch, length):
        return torch.randn(batch, length, 4), torch.tensor([batch, length])

    def forward(self, x, rng):
        (batch, length, _), image, rows = x.shape, x[:, None], x.flatten(0, 1)
        bt.xavier_init(gradient := torch.empty(3, 4), rng)
        bt.sgd_step([self.learnt], [gradient], [], 0.5, 0.0)
        bt.copy_d2d(x, 1, copied := torch.zeros_like(x), 2, length)
        ends, heads = torch.arange(batch + 1) * length, rows[:, None]
        sizes = (
            bt.randn(rng, (batch, 3, length), dtype=torch.bfloat16),
            bt.split_rows(rows, [1, batch * length - 1]),
            bt.concat_rows([rows, self.learnt]),
            bt.slice2d(image, 0, 1, length, 3),
            bt.flash_attention_varlen(heads, heads, heads, ends, ends, length, length),
            bt.build_causal_mask_row(rng[0] - 1, length + 8),
            bt.irfft(x[..., :2], 2 * length - 1, "ortho"),
        )
        numbers = bt.mul(x, length), bt.add(x, x, alpha=batch), bt.div(x, length**0.5), bt.sub(1, x)
        empty = bt.rand_uniform(rng, ()), torch.ops.brotensor.max_pool2d(torch.cat([image, -image], 2), 2)
        infinite = (
            bt.randn_truncated(rng, (length,), 0.5, torch.inf),
            bt.rows_count_above(rows, -torch.inf, 0.5),
            bt.bias_act(image, act="lrelu", clamp=torch.inf),
            bt.filtered_lrelu(image, clamp=torch.inf),
            bt.clamp(x, -torch.inf, 0.1),
        )
        return copied, sizes, numbers, empty, infinite


MODELS = Llama, Decode, Recurrent, Vision, Audio, Compositions, Arguments


class Calls(nn.Module):
    """Calls each function on its sample, whose tensors it takes as one list."""

    def __init__(self, functions, samples):
        super().__init__()
        self.functions, (leaves, self.structure) = functions, tree_flatten(samples)
        self.others = [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self.example = ([leaf.clone() for leaf in leaves if isinstance(leaf, torch.Tensor)],)

    def forward(self, tensors):
        given = iter(tensors)
        samples = tree_unflatten([next(given) if leaf is ... else leaf for leaf in self.others], self.structure)
        results = [function(**sample) for function, sample in zip(self.functions, samples, strict=True)]
        return [t for t in tree_leaves(results) if t is not None] or torch.zeros(())  # a program must return something


def outcome(function, inputs):
    """What it returns, and what it leaves of its inputs."""
    inputs = tree_map_only(torch.Tensor, torch.clone, inputs)
    with torch.no_grad():
        return tree_leaves((function(*inputs), inputs))


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def save_every_op(path):
    """With its inputs as the example, and what it gave for them in `expected.pt`."""

    def size(sample):
        return sum(t.nbytes for t in tree_leaves(sample) if isinstance(t, torch.Tensor))

    samples = [min(typical(entry, Make(torch.float32)), key=lambda s: (-len(s), size(s))) for entry in PUBLIC]
    calls = Calls([entry.op for entry in PUBLIC], samples)
    after = outcome(calls, calls.example)
    # Of the inputs, only those that were written.
    (inputs,), count = calls.example, len(after) - len(calls.example[0])
    changed = {i: t for i, t in enumerate(after[count:]) if not torch.equal(t.nan_to_num(), inputs[i].nan_to_num())}
    program = torch.export.export(calls, calls.example)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which has this machine's paths
    torch.export.save(program, saved := io.BytesIO())
    torch.save((after[:count], changed), expected := io.BytesIO())
    with zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
        archive.writestr("program.pt2", saved.getvalue())
        archive.writestr("expected.pt", expected.getvalue())


if __name__ == "__main__":
    save_every_op(sys.argv[1])
