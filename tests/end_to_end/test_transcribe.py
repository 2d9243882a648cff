"""The transcription example."""

import io
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

av = pytest.importorskip("av")  # `make gpu-report` installs nothing
import transcribe  # noqa: E402

SENTENCE = "Hello, my name is John, and I am going to the market."


def tones(rate, seconds, *hertz):
    times = torch.arange(round(rate * seconds), dtype=torch.float64) / rate
    return sum(torch.sin(2 * math.pi * f * times) for f in hertz).float() / 4


class Unseekable(io.BytesIO):
    """An encoder cannot go back to put a length in the header, as when it writes to a pipe."""

    def seekable(self):
        return False


def encoded(samples, rate, format="wav", codec="pcm_f32le", piped=False, tags=(), **options):
    """The bytes of a file of samples `[T]` or `[T, channels]`."""
    samples = np.asarray(samples, np.float32)
    channels = 1 if samples.ndim == 1 else samples.shape[1]
    layout = {1: "mono", 2: "stereo", 3: "3.0", 6: "5.1", 16: "hexadecagonal"}[channels]
    with av.open(
        file := Unseekable() if piped else io.BytesIO(), "w", format, metadata_encoding="latin-1"
    ) as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, rate, options, layout=layout)
        container.start_encoding()
        for start in range(0, len(samples), 4096):
            frame = av.AudioFrame.from_ndarray(samples[start : start + 4096].reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def read(folder, content):
    (path := folder / "no: suffix").write_bytes(content)
    return transcribe.read_audio(path)


def pitch(samples):
    return torch.fft.rfft(samples).abs().argmax().item() * 16000 / len(samples)


def refusal(*arguments):
    with pytest.raises(SystemExit) as stopped:
        transcribe.main([*map(str, arguments)])
    return stopped.value.code


@pytest.fixture(scope="module")
def whisper():
    try:
        transcribe.open_model(transcribe.DEFAULT_MODEL, "cpu")
    except OSError as error:
        pytest.skip(f"{transcribe.DEFAULT_MODEL} cannot be fetched: {error}")


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng, which makes the speech, is not installed")
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, SENTENCE], check=True)
    return transcribe.read_audio(path).numpy(), 16000


@pytest.mark.parametrize("mels", [80, 128])
def test_the_features_are_whispers(backend, mels):
    extractor, samples = (
        transformers.WhisperFeatureExtractor(mels),
        tones(16000, 2, 440, 3000) + torch.randn(32000) / 50,
    )
    theirs = extractor(samples.numpy(), sampling_rate=16000, return_tensors="pt").input_features[0]
    if backend.emulation != "off":  # which is slow: silence from the third second on changes nothing before it
        filters = torch.from_numpy(extractor.mel_filters).T.float()
        ours = transcribe.log_mel(torch.cat([samples, torch.zeros(1600)]), torch.hann_window(400), filters)
        theirs = theirs[:, :210]
    else:
        ours = transcribe.features_of(samples.to(backend.device), extractor, compiled=False)
    assert_close(ours.cpu(), theirs, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("error:.*complex")
def test_the_features_of_a_long_recording_compile_as_one_graph():
    extractor, samples = transformers.WhisperFeatureExtractor(), torch.randn(16000 * 31 + 77) / 10
    theirs = extractor(samples.numpy(), sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt")
    ours, (code,) = run_and_get_code(transcribe.features_of, samples, extractor, True)
    assert_close(ours, theirs.input_features[0], rtol=0, atol=1e-4)
    assert "brotensor.stft" in code and "complex64" not in code


@pytest.mark.parametrize(("rate", "seconds"), [(8000, 1.5), (11025, 31), (22051, 1), (44100, 61.3), (192000, 0.5)])
def test_resampling_keeps_what_both_rates_hold_and_nothing_else(tmp_path, rate, seconds):
    too_high = [f for f in (8100, 10000, 21000) if f < rate / 2]
    ours = read(tmp_path, encoded(tones(rate, seconds, 440, 3500, *too_high), rate))
    assert_close(ours[1600:-1600], tones(16000, seconds, 440, 3500)[1600:-1600], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("format", "codec", "channels"),
    [
        ("wav", "pcm_u8", 1),
        ("wav", "pcm_f64le", 6),
        ("wav", "pcm_s16le", 16),
        ("flac", "flac", 2),
        ("aiff", "pcm_s16be", 3),
    ],
)
def test_channels_are_averaged(tmp_path, format, codec, channels):
    written = np.random.default_rng(0).uniform(-0.9, 0.9, (500, channels))
    samples = read(tmp_path, encoded(written, 16000, format, codec))
    assert_close(samples, torch.from_numpy(written.mean(1)).float(), rtol=0, atol=1e-2 if "8" in codec else 1e-4)


KINDS = {"mp3": "libmp3lame", "opus": "libopus", "flac": "flac", "adts": "aac", "wav": "pcm_s16le", "webm": "libopus"}


@pytest.mark.parametrize("format", KINDS)
def test_a_file_whose_header_has_no_length_is_read_to_its_end(tmp_path, format):
    """The noise takes many bytes, so a length that is guessed from the first packets is far too short."""
    written = torch.cat([torch.randn(48000) / 4, tones(48000, 4, 440), tones(48000, 1, 1000)])
    variable = {"flags": "+qscale", "global_quality": "236"} if format == "mp3" else {}
    samples = read(tmp_path, encoded(written, 48000, format, KINDS[format], piped=True, **variable))
    assert len(samples) / 16000 == pytest.approx(6, abs=0.1) and pitch(samples[-12000:-4000]) == 1000


@pytest.mark.parametrize(
    ("format", "rate", "channels"),
    [("mp3", 48000, 1), ("mp3", 22050, 2), ("opus", 48000, 1), ("adts", 22050, 2), ("flac", 48000, 1)],
)
def test_joined_files_are_read_whole_and_a_skipped_packet_is_told(tmp_path, capsys, format, rate, channels):
    parts = (tones(48000, 2, 440), 48000), (tones(rate, 3, 1000)[:, None].repeat(1, channels), rate)
    samples = read(tmp_path, b"".join(encoded(*part, format, KINDS[format]) for part in parts))
    assert len(samples) / 16000 == pytest.approx(5, abs=0.25)
    assert (pitch(samples[4000:12000]), pitch(samples[-12000:-4000])) == (440, 1000)
    if format == "mp3":
        assert re.search(
            r"warning: .*: 1 of its \d+ packets could not be decoded, the first at 2.0 s", capsys.readouterr().err
        )


def test_a_tag_that_is_not_utf8_does_no_harm(tmp_path):
    assert read(tmp_path, encoded([0.5, -0.25], 16000, tags={"title": "Größe"})).tolist() == [0.5, -0.25]


@pytest.mark.parametrize(("format", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("ipod", "alac")])
def test_a_pipe_is_read(format, codec):
    reading, writing = os.pipe()
    os.write(writing, encoded([0.5, -0.25] * 50, 16000, format, codec, piped=format != "ipod"))
    os.close(writing)
    samples = transcribe.read_audio(Path(f"/dev/fd/{reading}"))
    os.close(reading)
    assert samples.tolist() == [0.5, -0.25] * 50


def write_playlist(path):
    path.with_name("part.wav").write_bytes(encoded(np.zeros(999), 16000))
    path.write_text("ffconcat version 1.0\nfile part.wav\n")


def write_unlike_streams(path):
    path.write_bytes(b"".join(encoded(np.zeros((48000, channels)), 48000, "opus", "libopus") for channels in (1, 2)))


def write_mostly_damaged(path):
    content = bytearray(encoded(tones(16000, 3, 440), 16000, "ipod", "aac"))
    start, end = content.index(b"mdat") + 400, content.index(b"moov") - 4
    content[start:end] = b"\x01\xff" * ((end - start) // 2) + b"\x01" * ((end - start) % 2)
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("missing.wav", lambda path: None, "No such file or directory"),
        ("folder.wav", lambda path: path.mkdir(), "Is a directory"),
        ("empty.wav", lambda path: path.touch(), "it is empty"),
        (
            "text.wav",
            lambda path: path.write_text("not audio at all\n" * 9),
            "Invalid data found when processing input",
        ),
        ("picture.pgm", lambda path: path.write_bytes(b"P5 2 2 255 abcd"), "it holds no audio"),
        ("list.txt", write_playlist, "Invalid argument"),
        ("damaged.m4a", write_mostly_damaged, r"\d+ of its \d+ packets could not be decoded"),
        ("unlike.opus", write_unlike_streams, ".* joined Ogg streams of unlike rates or channels do"),
        ("bare.raw", lambda path: path.write_bytes(bytes(99)), "a raw file does not say its rate or its encoding"),
        ("header.wav", lambda path: path.write_bytes(encoded([], 8000)), "it holds no samples, .*"),
        ("click.wav", lambda path: path.write_bytes(encoded([1.0], 8000)), ".* too few to resample"),
        (
            "nan.wav",
            lambda path: path.write_bytes(encoded([0, np.nan], 16000)),
            "it holds samples that are NaN or infinite",
        ),
    ],
)
def test_a_file_is_refused_with_its_cause(tmp_path, name, write, cause):
    write(path := tmp_path / name)
    assert re.fullmatch(f"error: cannot read {re.escape(str(path))}: {cause}", refusal(path))


def test_bad_options_are_refused(tmp_path, capsys):
    (path := tmp_path / "a.wav").write_bytes(encoded(np.zeros(800), 8000))
    assert refusal(path, "--plot", "a.doc") == refusal(path, "--device", "abacus") == 2
    assert "--plot must end in" in (said := capsys.readouterr().err) and "--device abacus cannot be used" in said
    assert refusal(path, "--model", tmp_path / "none").endswith("there is no such folder")
    transformers.LlamaConfig().save_pretrained(tmp_path)
    assert refusal(path, "--model", tmp_path).endswith("it is a llama model, not a Whisper")


def test_what_needs_the_model_is_refused_too(whisper, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encoded(np.zeros(800), 8000))
    assert "--language klingon cannot be used" in refusal(path, "--no-compile", "--language", "klingon")
    assert "cannot write" in refusal(path, "--no-compile", "--plot", tmp_path / "none/a.png")


def test_it_transcribes_stereo_speech_and_plots_it(whisper, speech, tmp_path, capsys):
    samples, rate = speech
    path = tmp_path / r"$\nonsense$ <b>.flac"
    path.write_bytes(encoded(np.stack([samples, samples / 2], 1), rate, "flac", "flac"))
    transcribe.main([str(path), "--plot", str(tmp_path / "mel.png")])
    assert capsys.readouterr().out.lower().replace(",", "") == SENTENCE.lower().replace(",", "") + "\n"
    assert (tmp_path / "mel.png").read_bytes().startswith(b"\x89PNG")


def test_it_hears_what_comes_after_thirty_seconds(whisper, speech, tmp_path, capsys):
    samples, rate = speech
    (path := tmp_path / "long.wav").write_bytes(encoded(np.concatenate([samples, np.zeros(27 * rate), samples]), rate))
    transcribe.main([str(path), "--no-compile", "--language", "en"])
    assert capsys.readouterr().out.count("my name is John") == 2
