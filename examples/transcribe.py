"""Transcribes an audio file with Whisper. PyAV decodes it, and the log-mel features run on brotensor's ops."""

import argparse
import io
import itertools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import torch
import torch.nn.functional as F
from torch import Tensor

import brotensor_torch as bt

DEFAULT_MODEL = "openai/whisper-tiny"
RATE, N_FFT, HOP, SECONDS = 16000, 400, 160, 30  # Whisper's


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="WAV, FLAC, Ogg, MP3, a video, or anything else that FFmpeg reads")
    add("--model", default=DEFAULT_MODEL, help="a Whisper's Hugging Face name or folder (default: %(default)s)")
    add("--language", help="that is spoken, such as en or french (default: detected)")
    add("--plot", type=Path, metavar="IMAGE", help="also draw the log-mel spectrogram, as PNG, SVG or PDF")
    add("--device", default="cpu", help="(default: %(default)s)")
    add("--no-compile", action="store_true", help="compute the features without torch.compile, which starts sooner")
    args = parser.parse_args(argv)
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot must end in .png, .svg or .pdf, got {args.plot}")
    try:
        torch.zeros(1, device=args.device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {args.device} cannot be used: {str(error).splitlines()[0]}")
    return args


def decode(container: av.container.InputContainer, path: Path) -> Iterator[av.AudioFrame]:
    """As ffmpeg does, it goes on past a packet that does not decode, such as the tag between two joined MP3 files."""
    if (stream := container.streams.best("audio")) is None:
        raise ValueError("it holds no audio")
    packets, seconds, skipped_at = 0, 0.0, []
    for packet in container.demux(stream):
        packets += packet.size > 0  # the last, empty one drains the decoder
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            skipped_at.append(seconds)
            continue
        seconds += sum(frame.samples / frame.rate for frame in frames)
        yield from frames
    if skipped_at:
        count = f"{len(skipped_at)} of its {packets} packets could not be decoded"
        if len(skipped_at) > 2 / 3 * packets:  # ffmpeg's limit
            raise ValueError(count)
        print(f"warning: {path}: {count}, the first at {skipped_at[0]:.1f} s; going on without them", file=sys.stderr)


def resample(frames: Iterator[av.AudioFrame]) -> Iterator[Tensor]:
    """The mean of the channels, at Whisper's rate. Joined files may change their rate or their channels midway."""
    for _, alike in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.rate)):
        # The default filter is short, and folds what lies just above 8 kHz back into the band.
        resampler = av.AudioResampler("flt", rate=RATE, options={"filter_size": "256"})
        for frame in itertools.chain(alike, [None]):
            for block in resampler.resample(frame):
                yield torch.from_numpy(block.to_ndarray()).view(block.samples, -1).mean(1)


def read_audio(path: Path) -> Tensor:
    """A file's samples, as Whisper takes them. A file that gives none raises OSError or ValueError."""
    with path.open("rb") as file:
        if not file.peek(1):
            raise ValueError("it is empty")
        if path.suffix.lower() == ".raw":
            raise ValueError("a raw file does not say its rate or its encoding")
        source = file if file.seekable() else io.BytesIO(file.read())  # an MP4's index may come last
        try:
            # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
            options = {"protocol_whitelist": "none"}
            with av.open(source, "r", container_options=options, metadata_errors="replace") as container:
                blocks = list(resample(decode(container, path)))
        except av.error.PatchWelcomeError:
            raise ValueError(
                "it needs what FFmpeg lacks, as joined Ogg streams of unlike rates or channels do"
            ) from None
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from None
    if not blocks:
        raise ValueError("it holds no samples, or too few to resample")
    samples = torch.cat(blocks)
    if not samples.isfinite().all():
        raise ValueError("it holds samples that are NaN or infinite")
    return samples


def log_mel(samples: Tensor, window: Tensor, filters: Tensor) -> Tensor:
    """Whisper's features `[mels, frames]`, from filters `[mels, bins]`. No tensor is complex, so it compiles whole."""
    power = bt.complex_abs(bt.stft(samples, window, N_FFT, HOP)[:, :-1]).square()
    decades = bt.matmul(filters, power).clamp(min=1e-10).log10()
    return (torch.maximum(decades, decades.max() - 8) + 4) / 4


def features_of(samples: Tensor, extractor: Any, compiled: bool) -> Tensor:
    """Of at least 30 seconds, which is what the model takes at once. Only the mel filters are the extractor's."""
    padded = F.pad(samples, (0, max(SECONDS * RATE - len(samples), 0)))
    filters = torch.from_numpy(extractor.mel_filters).T.float().contiguous().to(samples.device)
    function = torch.compile(log_mel, fullgraph=True) if compiled else log_mel
    return function(padded, torch.hann_window(N_FFT, device=samples.device), filters)


def plot(features: Tensor, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes, (mels, frames) = figure.subplots(), features.shape
    decibels = (features.cpu().numpy() * 4 - 4) * 10
    image = axes.imshow(decibels, origin="lower", aspect="auto", extent=(0, frames * HOP / RATE, 0, mels), cmap="magma")
    axes.set(xlabel="seconds", ylabel="mel band")
    axes.set_title(title, parse_math=False)
    figure.colorbar(image, label="dB")
    figure.savefig(path)


def open_model(name: str, device: str) -> tuple[Any, Any]:
    import transformers

    if not Path(name).is_dir() and name.startswith((".", "/", "~")):
        raise FileNotFoundError("there is no such folder")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if (kind := transformers.AutoConfig.from_pretrained(name).model_type) != "whisper":
        raise ValueError(f"it is a {kind} model, not a Whisper")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    return model.to(device), transformers.WhisperProcessor.from_pretrained(name)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    try:
        samples = read_audio(args.file)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {args.file}: {getattr(error, 'strerror', None) or error}")
    try:
        model, processor = open_model(args.model, args.device)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot run {args.model}: {error}")

    features = features_of(samples.to(args.device), processor.feature_extractor, not args.no_compile)
    if args.plot:
        title = os.fsencode(args.file.name).decode(errors="replace")
        try:
            plot(features[:, : math.ceil(len(samples) / HOP)], title, args.plot)
        except OSError as error:
            sys.exit(f"error: cannot write {args.plot}: {error.strerror}")

    # Timestamps let the model move through a longer recording without cutting a word.
    is_long = features.shape[1] > SECONDS * RATE // HOP
    try:
        tokens = model.generate(features[None], language=args.language, return_timestamps=is_long)
    except ValueError as error:
        if args.language is None:
            raise
        sys.exit(f"error: --language {args.language} cannot be used: {error}")
    print(processor.tokenizer.decode(tokens[0], skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
