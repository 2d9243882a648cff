from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._testing.entry import SMALL_EDGES, Benchmark, Entry, Make, Sample

Bad = Iterator[tuple[str, Sample]]

LENGTHS = (1, 2, 400, 997, 1024)
VOCOS = "Vocos, 30 s at 24 kHz"
BINS, FRAMES, SAMPLES = 513, 2813, 720000


def _spectra(make: Make) -> Iterator[Sample]:
    yield {"z": make(2, 3, 12, 2)}
    yield {"z": make(7, 2), "norm": "ortho"}
    yield {"z": make(3, 5, 2), "norm": "forward"}
    yield {"z": make(2, 0, 5, 2)}
    for n in LENGTHS:
        yield {"z": make(2, n, 2)}


def _bad_spectra(make: Make) -> Bad:
    yield "z", {"z": make(2)}
    yield "z", {"z": make(4, 3)}
    yield "z", {"z": make(4, 0, 2)}
    yield "z", {"z": torch.view_as_complex(make(4, 2, 2))}
    yield "norm", {"norm": "none"}


def _signals(make: Make) -> Iterator[Sample]:
    for sample in _spectra(make):
        yield {"x": sample.pop("z")[..., 0].clone(), **sample}


def _bad_signals(make: Make) -> Bad:
    yield "x", {"x": make()}
    yield "x", {"x": make(4, 0)}
    yield "x", {"x": make.below(3, 4)}
    yield "norm", {"norm": "none"}


def _half_spectra(make: Make) -> Iterator[Sample]:
    yield {"z": make(2, 3, 7, 2), "length": 12}
    yield {"z": make(6, 2), "length": 7, "norm": "ortho"}
    yield {"z": make(3, 3, 2), "length": 10, "norm": "forward"}
    yield {"z": make(0, 3, 2), "length": 4}
    for n in LENGTHS:
        yield {"z": make(2, n // 2 + 1, 2), "length": n}


def _bad_half_spectra(make: Make) -> Bad:
    yield from _bad_spectra(make)
    yield "length", {"length": 0}


def _broadcasts() -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    yield (2, 3, 19), (2, 3, 19)
    yield (2, 5, 9), (5, 1)
    yield (3, 1, 17), (4, 17)
    yield (), ()
    yield (0, 3), (1, 3)
    yield (2, 1, 2, 1, 3), (2, 1, 2, 1)  # more dimensions than the kernels walk
    yield (3, 6007), (6007,)  # several threads


def _products(make: Make) -> Iterator[Sample]:
    for i, (a, b) in enumerate(_broadcasts()):
        yield {"a": make(*a, 2), "b": make(*b, 2), "conjugate": i % 2 == 1}
    for conjugate in (False, True):
        yield {"a": make(4, 9, 2), "b": make(4, 9, 2, dtype=make.mixed), "conjugate": conjugate}
    for n in (*SMALL_EDGES, 511, 512, 513):
        yield {"a": make(n, 2), "b": make(n, 2)}


def _bad_products(make: Make) -> Bad:
    yield "a", {"a": make(2, 3, 19, 1)}
    yield "b", {"b": make()}
    yield "b", {"b": make(18, 2)}
    yield "b", {"b": make(19, 2, dtype=torch.float64)}


def _values(make: Make) -> Iterator[Sample]:
    for shape in ((2, 3, 19), (), (0, 5), (2100,)):
        yield {"z": make(*shape, 2)}
    yield {"z": make.exact([[re, im] for re in (-2, 0, 2) for im in (-2, 0, 2)], make.dtype)}


def _bad_values(make: Make) -> Bad:
    yield "z", {"z": make()}
    yield "z", {"z": make(4, 3)}
    yield "z", {"z": make.below(3, 4, 2)}


def _values_backward(make: Make) -> Iterator[Sample]:
    for sample in _values(make):
        yield {"grad": make(*sample["z"].shape[:-1]), **sample}


def _bad_grad(make: Make) -> Bad:
    yield "grad", {"grad": make(5)}


def _polar(make: Make) -> Iterator[Sample]:
    for magnitude, phase in _broadcasts():
        yield {"magnitude": make(*magnitude), "phase": make(*phase, scale=4)}
    yield {"magnitude": make(40), "phase": make(40, scale=1e4, dtype=make.mixed)}


def _bad_polar(make: Make) -> Bad:
    yield "magnitude", {"magnitude": make.below(3, 19)}
    yield "phase", {"phase": make(18)}
    yield "phase", {"phase": make.below(3, 19)}


def _polar_backward(make: Make) -> Iterator[Sample]:
    for sample in _polar(make):
        yield {"grad": make(*torch.broadcast_shapes(*(t.shape for t in sample.values())), 2), **sample}


def _framings(make: Make) -> Iterator[tuple[tuple[int, ...], int, Sample]]:
    """The leading shape, the signal's length, and the arguments that both directions take."""

    def framing(n_fft: int, hop: int, width: int = 0, dtype: torch.dtype | None = None, **options: bool) -> Sample:
        window = make(width or n_fft, dtype=dtype).abs() / 2 + 0.5
        return {"window": window, "n_fft": n_fft, "hop_length": hop, "center": True, "normalized": False} | options

    yield (2, 3), 50, framing(16, 4)
    yield (), 41, framing(9, 2, 6, center=False, normalized=True)
    yield (2,), 30, framing(7, 3, 4, make.mixed)
    yield (0,), 20, framing(8, 2)
    yield (1,), 5, framing(8, 1)  # the shortest that can be reflected
    yield (2,), 8, framing(8, 2, center=False)
    yield (2,), 70, framing(6, 20)  # gaps
    yield (), 9, framing(1, 1)
    yield (), 9, framing(2, 1)
    yield (1,), 1100, framing(128, 33)  # either side of a GPU's squares
    yield (1,), 1000, framing(60, 32)
    yield (), 9000, framing(1024, 128)  # several pieces of a signal
    yield (3,), 8000, framing(400, 160, center=False)  # and several signals in a piece


def _frame_count(length: int, framing: Sample) -> int:
    n_fft = framing["n_fft"]
    return (length + n_fft // 2 * 2 * framing["center"] - n_fft) // framing["hop_length"] + 1


def _spectrogram(make: Make, leading: tuple[int, ...], length: int, framing: Sample) -> Tensor:
    return make(*leading, framing["n_fft"] // 2 + 1, _frame_count(length, framing), 2)


def _stfts(make: Make) -> Iterator[Sample]:
    for leading, length, framing in _framings(make):
        yield {"x": make(*leading, length), **framing}


def _istfts(make: Make) -> Iterator[Sample]:
    for i, (leading, length, framing) in enumerate(_framings(make)):
        yield {"z": _spectrogram(make, leading, length, framing), **framing, "length": length if i % 2 else None}
    first = next(_framings(make))
    for length in (0, 7, 70, 17000):
        yield {"z": _spectrogram(make, (1,), *first[1:]), **first[2], "length": length}


def _stfts_backward(make: Make) -> Iterator[Sample]:
    for leading, length, framing in list(_framings(make))[:-2]:
        yield {"grad": _spectrogram(make, leading, length, framing), **framing, "length": length}


def _istfts_backward(make: Make) -> Iterator[Sample]:
    for leading, length, framing in list(_framings(make))[:-2]:
        yield {"grad": make(*leading, length), **framing, "frames": _frame_count(length, framing)}


def _bad_framings(make: Make) -> Bad:
    yield "n_fft", {"n_fft": 0}
    yield "hop_length", {"hop_length": 0}
    yield "hop_length", {"hop_length": 2**62}
    yield "window", {"window": make(17)}
    yield "window", {"window": make(0)}
    yield "window", {"window": make(1, 16)}
    yield "window", {"window": make.below(2, 16)}


def _bad_stfts(make: Make) -> Bad:
    yield "x", {"x": make()}
    yield "x", {"x": make(2, 8)}
    yield "x", {"x": make(2, 15), "center": False}
    yield from _bad_framings(make)


def _bad_istfts(make: Make) -> Bad:
    yield "z", {"z": make(9, 2)}
    yield "z", {"z": make(16, 13, 2)}
    yield "z", {"z": make(9, 0, 2)}
    yield "length", {"length": -1}
    yield from _bad_framings(make)


def _bad_stfts_backward(make: Make) -> Bad:
    yield "grad", {"length": 60}
    yield "length", {"length": 8}


def _bad_istfts_backward(make: Make) -> Bad:
    yield "frames", {"frames": 0}


_real, _complex = torch.view_as_real, torch.view_as_complex


def _in_float32(eager: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch has no complex bfloat16."""

    def call(first: Tensor, *rest: Any) -> Tensor:
        if first.dtype == torch.float32:
            return eager(first, *rest)
        return eager(*(t.float() if isinstance(t, Tensor) else t for t in (first, *rest))).to(first.dtype)

    return call


def _twin(name: str, model: str, sample: Callable[[Make], Sample], eager: Callable[..., Any]) -> Benchmark:
    """Inductor generates no code for complex dtypes, so compiling the peer changes nothing."""
    return Benchmark(name, model, sample, _in_float32(eager), compiled=False)


def _torch_stft(x: Tensor, window: Tensor, n_fft: int, hop_length: int) -> Tensor:
    return _real(torch.stft(x, n_fft, hop_length, window=window, return_complex=True))


def _torch_istft(z: Tensor, window: Tensor, n_fft: int, hop_length: int) -> Tensor:
    return torch.istft(_complex(z), n_fft, hop_length, window=window)


def _hann(make: Make, n_fft: int, hop: int, **signal: Tensor) -> Sample:
    return {**signal, "window": torch.hann_window(n_fft, device=make.device), "n_fft": n_fft, "hop_length": hop}


def _short_time(name: str, model: str, sample: Callable[[Make], Sample], backward: bool = False) -> Benchmark:
    def eager(*args: Any) -> Tensor:
        return (_torch_istft if args[0].dim() == 4 else _torch_stft)(*args)

    return Benchmark(name, model, sample, _in_float32(eager), compiled=False, backward=backward)


def _vocos(make: Make) -> Sample:
    return {"z": make(make.count(BINS, 1), FRAMES, 2)}


def _vocos_frames(make: Make) -> Sample:
    return _hann(make, 1024, 256, z=make(1, BINS, make.count(FRAMES, 8), 2))


_Transform = partial(Entry, always_by_aten=lambda sample: True, same_bits_for_any_strides=False)


def _complex_transform(name: str, eager: Callable[[Tensor], Tensor]) -> Entry:
    case = _twin(
        "512 of 1024", VOCOS, lambda make: {"z": make(make.count(512, 2), 1024, 2)}, lambda z: _real(eager(_complex(z)))
    )
    return _Transform(name, _spectra, _bad_spectra, (case,))


ENTRIES = (
    _complex_transform("fft", torch.fft.fft),
    _complex_transform("ifft", torch.fft.ifft),
    _Transform(
        "rfft",
        _signals,
        _bad_signals,
        (
            _twin(
                "3001 of 400",
                "Whisper",
                lambda make: {"x": make(make.count(3001, 8), 400)},
                lambda x: _real(torch.fft.rfft(x)),
            ),
        ),
    ),
    _Transform(
        "irfft",
        _half_spectra,
        _bad_half_spectra,
        (
            _twin(
                "2813 of 1024",
                VOCOS,
                lambda make: {"z": make(make.count(FRAMES, 4), BINS, 2), "length": 1024},
                lambda z, length: torch.fft.irfft(_complex(z), length),
            ),
        ),
    ),
    Entry(
        "complex_mul",
        _products,
        _bad_products,
        tuple(
            _twin(
                name,
                VOCOS,
                lambda make, frames=frames: {
                    "a": make(make.count(BINS, 1), FRAMES, 2),
                    "b": make(make.count(BINS, 1), frames, 2),
                },  # type: ignore[misc]
                lambda a, b: _real(_complex(a) * _complex(b)),
            )
            for name, frames in (("513×2813", FRAMES), ("513×2813 by a filter", 1))
        ),
    ),
    Entry("complex_abs", _values, _bad_values, (_twin("513×2813", VOCOS, _vocos, lambda z: _complex(z).abs()),)),
    Entry("complex_angle", _values, _bad_values, (_twin("513×2813", VOCOS, _vocos, lambda z: _complex(z).angle()),)),
    Entry(
        "complex_from_polar",
        _polar,
        _bad_polar,
        (
            _twin(
                "513×2813",
                VOCOS,
                lambda make: {
                    "magnitude": (x := make(make.count(BINS, 1), FRAMES).abs()),
                    "phase": make(*x.shape, scale=2),
                },
                lambda magnitude, phase: _real(torch.polar(magnitude, phase)),
            ),
        ),
    ),
    Entry("_complex_abs_backward", _values_backward, _bad_grad),
    Entry("_complex_angle_backward", _values_backward, _bad_grad),
    Entry("_complex_from_polar_backward", _polar_backward, _bad_grad),
    _Transform(
        "stft",
        _stfts,
        _bad_stfts,
        (
            _short_time(
                "30 s, 1024 by 256", VOCOS, lambda make: _hann(make, 1024, 256, x=make(1, make.count(SAMPLES, 2048)))
            ),
            _short_time("30 s, 400 by 160", "Whisper", lambda make: _hann(make, 400, 160, x=make(1, 480000))),
            _short_time("1 s, 400 by 160", "Whisper", lambda make: _hann(make, 400, 160, x=make(1, 16000))),
            _short_time(
                "16 of 8192, 1024 by 256",
                "HiFi-GAN's loss",
                lambda make: _hann(make, 1024, 256, x=make(16, 8192)),
                True,
            ),
        ),
    ),
    _Transform(
        "istft",
        _istfts,
        _bad_istfts,
        (
            _short_time("30 s, 1024 by 256", VOCOS, _vocos_frames),
            _short_time("30 s, 1024 by 256", VOCOS, _vocos_frames, True),
            _short_time("5 s, 16 by 4", "iSTFTNet", lambda make: _hann(make, 16, 4, z=make(1, 9, 27563, 2))),
        ),
    ),
    _Transform("_stft_backward", _stfts_backward, _bad_stfts_backward),
    _Transform("_istft_backward", _istfts_backward, _bad_istfts_backward),
)
