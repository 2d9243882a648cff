"""The transcription example."""

import math
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

soundfile = pytest.importorskip("soundfile")  # `make gpu-report` installs nothing
import transcribe  # noqa: E402

SENTENCE = "Hello, my name is John, and I am going to the market."


def tones(rate, seconds, *hertz):
    times = torch.arange(round(rate * seconds), dtype=torch.float64) / rate
    return sum(torch.sin(2 * math.pi * f * times) for f in hertz).float() / 4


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
    return soundfile.read(path)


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
def test_resampling_keeps_what_both_rates_hold_and_nothing_else(rate, seconds):
    too_high = [f for f in (8100, 10000, 21000) if f < rate / 2]
    ours = transcribe.resample(tones(rate, seconds, 440, 3500, *too_high), rate)
    assert_close(ours[1600:-1600], tones(16000, seconds, 440, 3500)[1600:-1600], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "subtype", "channels"),
    [("a.wav", "PCM_U8", 1), ("a.wav", "DOUBLE", 6), ("a.flac", "PCM_24", 2), ("a.aiff", "PCM_16", 3)],
)
def test_channels_are_averaged(tmp_path, name, subtype, channels):
    written = np.random.default_rng(0).uniform(-0.9, 0.9, (500, channels))
    soundfile.write(tmp_path / name, written, 48000, subtype)
    samples, rate = transcribe.read_audio((tmp_path / name).rename(tmp_path / "no suffix"))
    assert rate == 48000
    assert_close(samples, torch.from_numpy(written.mean(1)).float(), rtol=0, atol=1e-2 if "8" in subtype else 1e-4)


def test_a_pipe_is_read(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", [0.5, -0.25], 8000)
    reading, writing = os.pipe()
    os.write(writing, path.read_bytes())
    os.close(writing)
    samples, rate = transcribe.read_audio(Path(f"/dev/fd/{reading}"))
    os.close(reading)
    assert (samples.tolist(), rate) == ([0.5, -0.25], 8000)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("missing.wav", lambda path: None, "No such file or directory"),
        ("folder.wav", lambda path: path.mkdir(), "Is a directory"),
        ("empty.wav", lambda path: path.touch(), "it is empty"),
        ("text.wav", lambda path: path.write_text("not audio at all\n" * 9), "Format not recognised."),
        ("bare.raw", lambda path: path.write_bytes(bytes(99)), "a raw file does not say its rate or its encoding"),
        ("header.wav", lambda path: soundfile.write(path, np.zeros(0), 8000), "it holds no samples"),
        (
            "nan.wav",
            lambda path: soundfile.write(path, [0, np.nan], 8000, "FLOAT"),
            "it holds samples that are NaN or infinite",
        ),
    ],
)
def test_a_file_is_refused_with_its_cause(tmp_path, name, write, cause):
    write(path := tmp_path / name)
    assert refusal(path) == f"error: cannot read {path}: {cause}"


def test_bad_options_are_refused(tmp_path, capsys):
    soundfile.write(path := tmp_path / "a.wav", np.zeros(9), 8000)
    assert refusal(path, "--plot", "a.doc") == refusal(path, "--device", "abacus") == 2
    assert "--plot must end in" in (said := capsys.readouterr().err) and "--device abacus cannot be used" in said
    assert refusal(path, "--model", tmp_path / "none").endswith("there is no such folder")
    transformers.LlamaConfig().save_pretrained(tmp_path)
    assert refusal(path, "--model", tmp_path).endswith("it is a llama model, not a Whisper")


def test_what_needs_the_model_is_refused_too(whisper, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.zeros(1), 8000)
    assert "--language klingon cannot be used" in refusal(path, "--no-compile", "--language", "klingon")
    assert "cannot write" in refusal(path, "--no-compile", "--plot", tmp_path / "none/a.png")


def test_it_transcribes_stereo_speech_and_plots_it(whisper, speech, tmp_path, capsys):
    samples, rate = speech
    soundfile.write(path := tmp_path / r"$\nonsense$ <b>.flac", np.stack([samples, samples / 2], 1), rate)
    transcribe.main([str(path), "--plot", str(tmp_path / "mel.png")])
    assert capsys.readouterr().out.lower().replace(",", "") == SENTENCE.lower().replace(",", "") + "\n"
    assert (tmp_path / "mel.png").read_bytes().startswith(b"\x89PNG")


def test_it_hears_what_comes_after_thirty_seconds(whisper, speech, tmp_path, capsys):
    samples, rate = speech
    soundfile.write(path := tmp_path / "long.wav", np.concatenate([samples, np.zeros(27 * rate), samples]), rate)
    transcribe.main([str(path), "--no-compile", "--language", "en"])
    assert capsys.readouterr().out.count("my name is John") == 2
