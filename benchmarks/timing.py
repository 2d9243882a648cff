"""Times contenders in turns, so that a drift in the machine's speed falls on all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

OURS = "brotensor"


@dataclass
class Result:
    op: str
    case: str
    model: str
    dtype: str
    seconds: dict[str, float]  # each contender's median
    peer: str  # the fastest one
    ratio: float  # the median, over the rounds, of its time over ours
    spread: tuple[float, float]  # that ratio's first and last decile
    roofline_share: float  # the least time that the machine allows, over ours


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seconds_per_call(function: Callable[[], object], calls: int, device: torch.device) -> float:
    synchronise(device)
    began = time.perf_counter()
    for _ in range(calls):
        function()
    synchronise(device)
    return (time.perf_counter() - began) / calls


def interleave(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int, patience: float = math.inf
) -> dict[str, list[float]]:
    """A turn is about 20 ms of calls, after one that warms the caches. A call that takes a second needs no warming.

    No round starts once `patience` seconds have gone on them.
    """
    calls, slow = {}, {}
    for name, function in contenders.items():
        slow[name] = seconds_per_call(function, 1, device) > 1
        calls[name] = 1 if slow[name] else max(1, round(0.02 / seconds_per_call(function, 3, device)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    began = time.perf_counter()
    for turn in range(rounds):
        if time.perf_counter() - began > patience:
            break
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            if not slow[name]:
                contenders[name]()
            times[name].append(seconds_per_call(contenders[name], calls[name], device))
    return times


def summarise(
    op: str, case: str, model: str, dtype: torch.dtype, times: Mapping[str, list[float]], least: float
) -> Result:
    medians = {name: statistics.median(values) for name, values in times.items()}
    peer = min((name for name in medians if name != OURS), key=medians.__getitem__)
    ratios = [theirs / ours for theirs, ours in zip(times[peer], times[OURS], strict=True)]
    deciles = statistics.quantiles(ratios, n=10, method="inclusive")
    name = str(dtype).removeprefix("torch.")
    return Result(
        op,
        case,
        model,
        name,
        medians,
        peer,
        statistics.median(ratios),
        (deciles[0], deciles[-1]),
        least / medians[OURS],
    )
