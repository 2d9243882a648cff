"""The rules of attention: `b` is the batch, `h` the heads, and `q` the queries. Keys are never split."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Replicate

from ..._runtime.records import Call
from ..._runtime.sharding.plan import Rule, Rules, composed, multiples_of
from ..._runtime.torch_private import OpOverload, make_dtensor

# Changes the local arguments to suit a rank's share.
Adjustment = Callable[[dict[str, Any], Any], None]

_CONSTANTS: tuple[str, ...] = ("mask", "key_mask", "bias", "rng", "alibi_slopes", "sinks")
_CONSTANTS += ("lengths", "cu_seqlens_q", "cu_seqlens_k", "block_table")


def _rules(call: Call, keys: tuple[str, str], forms: dict[str, str], *adjustments: Adjustment) -> Iterator[Rule]:
    """Either ranks take whole groups of heads, or each takes part of one group, and its key head from them all."""
    group = call.q.shape[-2] // max(getattr(call, keys[0]).shape[-2], 1)

    def pick_key_head(local: dict[str, Any], share: Any) -> None:
        if "h" in share.plan.split:
            local.update({name: local[name].narrow(-2, share["h"][0] // group, 1) for name in keys})

    def rule(key_form: str, fits: Callable[[int, int], bool], *steps: Adjustment) -> Rule:
        def run(op: OpOverload, local: dict[str, Any], share: Any) -> Tensor:
            for adjust in steps:
                adjust(local, share)
            return op(**local)

        return Rule(
            forms | dict.fromkeys(keys, key_form) | {"sinks": "h"}, results, _CONSTANTS, fits={"h": fits}, local=run
        )

    lse = forms["q"][:-3] + "h" + forms["q"][-3]  # heads come before queries
    results = (forms["q"], lse) if call.op.name().endswith(".lse") else (forms["q"],)
    key_form = forms.get(keys[0], forms["q"].replace("q", "_"))
    yield rule(key_form, multiples_of(1), *adjustments)

    def in_one_group(start: int, stop: int) -> bool:
        return start < stop and start // group == (stop - 1) // group

    yield rule(key_form.replace("h", "_"), in_one_group, *adjustments, pick_key_head)


def _own_draws(rows: int, keys: int) -> Adjustment:
    """Gives each rank its own stretch of the dropout stream. Shards of the batch get what one process would draw."""

    def adjust(local: dict[str, Any], share: Any) -> None:
        if local["dropout_p"] == 0:
            return
        rng, mesh, split = local["rng"], share.mesh, share.plan.split
        if None in split and "rng" not in share.sharded:
            # Ranks that repeat one another's work must drop the same weights, even if they were seeded differently.
            placements = tuple(Replicate() if axis else Partial("max") for axis in split)
            rng = make_dtensor(rng, mesh, placements, rng.shape, rng.stride()).full_tensor()
        start, stop = share["b"] if "b" in share.plan.sizes else (0, 1)
        heads_before = start * share.plan.sizes["h"] + (stop - start) * share["h"][0]
        local["rng"] = torch.stack((rng[0], rng[1] + heads_before * rows * ((keys + 3) // 4)))

    return adjust


def _attention(call: Call) -> Iterator[Rule]:
    queries, keys = call.q.shape[1], call.k.shape[1]
    sees_no_later_key = (call.causal or call.window_right == 0) and keys >= queries
    ignores_positions = not call.causal and call.window_left < 0 and call.window_right < 0 and call.alibi_slopes is None

    def end_keys_with_queries(local: dict[str, Any], share: Any) -> None:
        """The last query stands at the last key, so the keys after a rank's last query must go."""
        if "q" in share.plan.split and sees_no_later_key:
            seen = keys - queries + share["q"][1]
            local.update({name: local[name][:, :seen] for name in ("k", "v")})
            local.update({n: t[..., :seen] for n in ("mask", "bias") if (t := local[n]) is not None and t.dim()})

    q = "q" if call.dropout_p == 0 and (sees_no_later_key or ignores_positions) else "_"
    forms = {"q": f"b{q}h_", "mask": f"bh{q}_", "bias": f"bh{q}_", "alibi_slopes": "bh"}
    return _rules(call, ("k", "v"), forms, _own_draws(queries, keys), end_keys_with_queries)


def _varlen(call: Call) -> Iterator[Rule]:
    draws = _own_draws(call.q.shape[0], min(call.max_seqlen_k, call.k.shape[0]))
    return _rules(call, ("k", "v"), {"q": "_h_", "alibi_slopes": "_h"}, draws)


def _decode(call: Call) -> Iterator[Rule]:
    """A pool of blocks has no batch, and packed queries cannot be split by it."""
    b = "b" if call.cu_seqlens_q is None else "_"
    forms = {
        "q": "b_h_" if call.cu_seqlens_q is None else "_h_",
        "k_cache": f"{b if call.block_table is None else '_'}_h_",
    }
    forms |= {"lengths": b, "key_mask": f"{b}_", "alibi_slopes": f"{b}h", "block_table": f"{b}_"}
    return _rules(call, ("k_cache", "v_cache"), forms)


def _append(call: Call) -> Iterator[Rule]:
    b = "b" if call.block_table is None and call.cu_seqlens is None else "_"
    forms = dict.fromkeys(("k", "v", "k_cache", "v_cache"), f"{b}_h_") | {"start": b}
    yield Rule(forms, (), ("start", "block_table", "cu_seqlens"))


def _merge(call: Call) -> Iterator[Rule]:
    yield Rule({"out_a": "bqh_", "lse_a": "bhq", "out_b": "bqh_", "lse_b": "bhq"}, ("bqh_", "bhq"))


_LAYER = {"x": "b~", "context": "b~", "key_mask": "b_", "bias": "bh__", "k": "b_h_", "v": "b_h_", "wo": "_h"}
_LAYER |= {kind + letter: "h~" for kind in "wbs" for letter in "qkv"}


def _layer_on_own_heads(op: OpOverload, local: dict[str, Any], share: Any) -> Any:
    if "num_heads" in local:
        start, stop = share["h"]
        local["num_heads"] = local["num_heads"] * (stop - start) // share.plan.sizes["h"]
    return composed(op, local, share)


def _layer(call: Call) -> Iterator[Rule]:
    """The first projections are split by rows, in whole groups of heads, and the last one by columns."""
    rows = call.wq.shape[0]
    groups = call.k.shape[2] if hasattr(call, "k") else call.wk.shape[0] * getattr(call, "num_heads", 1) // rows
    forms, fits = {"wq": "h_"} | _LAYER, {"h": multiples_of(rows // groups)}
    yield Rule(forms, ("b~",), _CONSTANTS, addend="bo", fits=fits, local=_layer_on_own_heads)


def _project_kv(call: Call) -> Iterator[Rule]:
    forms, fits = {"wk": "h_"} | _LAYER, {"h": multiples_of(call.wk.shape[0] // call.num_heads)}
    yield Rule(forms, ("b_h_", "b_h_"), fits=fits, local=_layer_on_own_heads)


_LAYERS = "attention mha self_attention cross_attention self_attention_bias flash_attention_qkvo"

RULES: dict[str, Rules] = {
    "flash_attention": _attention,
    "flash_attention_varlen": _varlen,
    "flash_attention_decode": _decode,
    "kv_cache_append": _append,
    "merge_attention": _merge,
    "flash_attention_windowed": lambda call: _rules(call, ("k", "v"), {"q": "b_h_", "key_mask": "b_"}),
    "rel_pos_attention": lambda call: _rules(call, ("k", "v"), {"q": "b_h_"}),
    **dict.fromkeys((*_LAYERS.split(), "flash_attention_q_with_kv_cached"), _layer),
    "flash_attention_project_kv": _project_kv,
    "cross_attention_with_map": lambda call: [
        Rule({"x": "b~", "context": "b~", "key_mask": "b_", "bias": "b___"}, ("b~", "b~"), _CONSTANTS)
    ],
    "self_attention_decomposed_rel_pos": lambda call: [Rule({"x": "b~"}, ("b~",))],
}
