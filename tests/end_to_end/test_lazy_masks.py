"""An ordinary batch of a transformers model has no dense mask, and any code that touches one finds transformers' own."""

import copy
import itertools
import pickle

import pytest
import torch
import transformers
import transformers.modeling_utils  # whose import registers our masks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils as masking

import brotensor_torch as bt
from brotensor_torch.integrations._attention import attention
from brotensor_torch.integrations._lazy_mask import LazyMask
from tests.support.models import (
    DECODERS,
    SMALL,
    assert_near,
    assert_same_gradients,
    checkpointed,
    decoder,
    padded_batch,
    patched,
)

POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [5, 6, 0, 1, 2, 3, 0]])


def packed(function, positions=POSITIONS):
    numbers = masking.find_packed_sequence_indices(POSITIONS)
    remapped = masking.remap_positions_for_packed_sequence(function, positions)
    return masking.and_masks(remapped, masking.packed_sequence_mask_function(numbers))


KNOWN = {
    "causal": lambda: masking.causal_mask_function,
    "bidirectional": lambda: masking.bidirectional_mask_function,
    "window": lambda: masking.sliding_window_causal_mask_function(3),
    "wide window": lambda: masking.sliding_window_causal_mask_function(99),
    "two-sided window": lambda: masking.sliding_window_bidirectional_mask_function(2),
}


def request(function, queries=7, keys=7, q_offset=0, kv_offset=0, padding=None, skip=False):
    sizes = {"batch_size": 2, "q_length": queries, "kv_length": keys, "q_offset": q_offset, "kv_offset": kv_offset}
    options = {"allow_is_causal_skip": skip, "dtype": torch.float32, "device": torch.device("cpu")}
    return sizes | options | {"mask_function": function, "attention_mask": padding}


def ours(name="brotensor", **arguments):
    return masking.ALL_MASK_ATTENTION_FUNCTIONS[name](**arguments)


def assert_means_the_same(arguments):
    """To our attention, and then as a tensor."""
    q, (k, v) = torch.randn(2, 2, arguments["q_length"], 8), torch.randn(2, 2, 1, arguments["kv_length"], 8)
    dense = masking.sdpa_mask(**arguments | {"allow_is_causal_skip": False})
    for name, theirs in (("brotensor", dense), ("brotensor|eager", masking.eager_mask(**arguments))):
        mask = ours(name, **arguments)
        is_lazy = isinstance(mask, LazyMask)
        if is_lazy or name == "brotensor":
            assert_near(attention(None, q, k, v, mask)[0], attention(None, q, k, v, dense)[0], what=str(arguments))
        assert mask is None or torch.equal(mask, theirs)
    return is_lazy


@pytest.mark.parametrize("kind", KNOWN)
def test_it_means_what_transformers_mask_means(kind):
    # With no cache, a growing one, a static one, a sliding one, and keys of another sequence.
    places = (7, 7, 0, 0), (3, 9, 6, 0), (4, 12, torch.tensor(0), 0), (3, 12, 4, 0), (3, 5, 8, 6), (9, 4, 0, 0)
    for place, width, skip in itertools.product(places, (None, 0, -2, 3), (False, True)):
        padding = None if width is None else torch.rand(2, place[1] + place[3] + width) < 0.8
        window = {"local_size": 3} if "window" in kind else {}
        is_lazy = assert_means_the_same(request(KNOWN[kind](), *place, padding, skip) | window)
        assert is_lazy or place[0] == 9 or (place[1] == 12 and kind == "two-sided window")
    assert assert_means_the_same(request(packed(KNOWN[kind]())))


@pytest.mark.parametrize(
    "make",
    [
        lambda: masking.chunked_causal_mask_function(3, torch.tensor([0, 1])),
        lambda: masking.or_masks(masking.causal_mask_function, masking.sliding_window_bidirectional_overlay(1)),
        lambda: masking.and_masks(masking.causal_mask_function, lambda b, h, q, k: (q + k) % 2 == 0),
        lambda: masking.packed_sequence_mask_function(torch.tensor([[0, 1] * 3 + [0]] * 2)),
        lambda: masking.remap_positions_for_packed_sequence(masking.causal_mask_function, POSITIONS),
        lambda: packed(KNOWN["window"](), 2 * POSITIONS),
    ],
    ids=["chunks", "a union", "a function of one's own", "mingled sequences", "positions alone", "positions with gaps"],
)
def test_what_is_not_recognised_stays_dense(make):
    assert not assert_means_the_same(request(make()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write", [lambda m: m.fill_(True), lambda m: m[:, 0].fill_(True), lambda m: m.__setitem__(..., True)]
)
def test_a_write_to_it_counts(mode, write):
    q, k, v = torch.randn(3, 2, 1, 7, 8)
    with mode():
        write(mask := ours(**request(masking.causal_mask_function)))
        assert mask.all()
        assert_near(attention(None, q, k, v, mask)[0], attention(None, q, k, v, None, is_causal=False)[0])


def test_it_can_be_copied_pickled_and_printed():
    arguments = request(KNOWN["window"](), padding=torch.rand(2, 7) < 0.8)
    mask, dense = ours(**arguments), masking.sdpa_mask(**arguments)
    assert torch.equal(copy.deepcopy(mask), dense) and torch.equal(pickle.loads(pickle.dumps(mask)), dense)
    assert mask.tolist() == dense.tolist() and (mask.numpy() == dense.numpy()).all() and "True" in repr(mask)


class Largest(TorchDispatchMode):
    """Notes the largest square that fits in the last two dimensions of any tensor that is made."""

    side = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sizes = [min(t.shape[-2:]) for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.dim() > 1]
        self.side = max([self.side, *sizes])
        return result


LENGTH = 300
BATCHES = {
    "padded": lambda: padded_batch(lengths=(LENGTH, 130)),
    "packed": lambda: {"position_ids": torch.arange(LENGTH)[None] % 170, "use_cache": False},
    "packed, with a cache": lambda: {"position_ids": torch.arange(LENGTH)[None] % 170},
    "numbered": lambda: {"seq_idx": (torch.arange(LENGTH)[None] // 170).int(), "use_cache": False},
}


def by_name(model):
    (ours := copy.deepcopy(model)).set_attn_implementation("brotensor")
    return ours


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("kind", "prepare"), [*itertools.product(DECODERS, [patched]), ("mistral", by_name)])
def test_a_decoder_makes_no_tensor_of_length_squared(kind, prepare, batch):
    model = prepare(decoder(kind, **{"sliding_window": 6} if kind == "mistral" else {}))
    inputs = {"input_ids": torch.randint(1, 120, (1, LENGTH))} | BATCHES[batch]()
    with Largest() as largest:
        model(**inputs).logits.sum().backward()
    assert largest.side < LENGTH


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_nor_does_an_encoder(kind):
    config = transformers.AutoConfig.for_model(kind, **SMALL, local_attention=6, cls_token_id=1, sep_token_id=2)
    model = transformers.AutoModel.from_config(config, attn_implementation="brotensor").eval()
    with Largest() as largest:
        model(**BATCHES["padded"]())
    assert largest.side < LENGTH


@pytest.mark.parametrize("kind", ["qwen2", "gemma2"])
def test_layers_that_are_compiled_checkpointed_or_skipped_take_it(kind):
    theirs, inputs = decoder(kind), padded_batch("right") | {"use_cache": False}
    expected = theirs(**inputs).logits[real := inputs["attention_mask"].bool()]
    expected.square().sum().backward()
    torch.compiler.reset()
    for change in ("compiled", "checkpointed", "skipped"):
        model = copy.deepcopy(theirs).train()
        model.zero_grad()
        bt.patch(model, skip=["model.layers.0"] if change == "skipped" else [])
        if change == "checkpointed":
            checkpointed(model)
        for layer in model.model.layers if change == "compiled" else ():
            layer.compile(backend="aot_eager", fullgraph=True)
        assert_near(found := model(**inputs).logits[real], expected, what=change)
        found.square().sum().backward()
        assert_same_gradients(model, theirs)
