"""WAV files and folders of images as inputs, and their subfolders as labels."""

import tracemalloc
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from cli_support import fails, jitquant, save
from PIL import Image
from torch import Tensor, nn

from jitquant import QuantizationError
from jitquant.cli._reading import Reading
from jitquant.cli._sounds import SoundDecoder

COMPARE = ("compare", "model.pt", "model.pt", "--json", "--inputs")
QUANTIZE = ("quantize", "model.pt", "-o", "out.pt", "--inputs")
PLAIN = ("--mean", "0,0,0", "--std", "1,1,1")
SOUND = np.random.default_rng(0).integers(-(2**15), 2**15, 100, dtype="int16")


def windows(path, window=None):
    return torch.stack(list(SoundDecoder(8000, window).read(Path(path))))


@pytest.mark.parametrize(
    ("container", "subtype", "channels"),
    [("WAV", "PCM_16", 1), ("WAV", "PCM_24", 2), ("WAVEX", "PCM_32", 4), ("WAV", "FLOAT", 1)],
)
def test_wav_encodings(container, subtype, channels):
    soundfile.write("a.wav", np.tile(SOUND[:, None] / 2**15, channels), 8000, subtype, format=container)
    assert np.array_equal(windows("a.wav"), SOUND[None] / 2**15)


def write_wav(name, samples=SOUND):
    Path(name).parent.mkdir(exist_ok=True)
    with wave.open(name, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return Path(name)


def test_windows_leave_out_the_rest_and_pad_a_short_file():
    path = write_wav("a.wav")
    assert np.array_equal(windows(path, 40) * 2**15, SOUND[:80].reshape(2, 40))
    assert np.array_equal(windows(path, 120) * 2**15, [[*SOUND, *[0] * 20]])


def test_a_long_wav_file_is_read_window_by_window():
    samples = np.tile(SOUND, 20_000)
    path = write_wav("a.wav", samples)
    tracemalloc.start()
    first = next(SoundDecoder(8000, 100).read(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(first * 2**15, SOUND) and peak < samples.nbytes / 10
    assert np.array_equal(windows(path)[0] * 2**15, samples)


def test_a_wav_file_is_listed_for_each_of_its_windows():
    long, short = write_wav("clips/a.wav"), write_wav("clips/b.wav", SOUND[:10])
    reading = Reading(decoders=(SoundDecoder(8000, 40),))
    assert reading.file_of_each_input(Path("clips")) == [long, long, short]


def test_bad_wav_files():
    Path("text.wav").write_text("RIFF")
    for path, cause in ((write_wav("empty.wav", SOUND[:0]), "no sound"), (Path("text.wav"), "not a valid")):
        with pytest.raises(QuantizationError, match=f"{path} .*{cause}"):
            windows(path)


class Listener(nn.Module):
    def forward(self, x: Tensor, sr: int) -> Tensor:
        return x


def test_a_folder_of_wav_files():
    save(Listener())
    write_wav("clips/a.wav"), write_wav("clips/B.WAV")
    run = jitquant(*COMPARE, "clips", "--sample-rate", 8000, "--window", 50)
    assert run.json["calls"] == 4
    assert "8000 Hz" in run.err and "float32[1, 50], 8000" in run.err
    assert "pass --sample-rate" in fails(*QUANTIZE, "clips")
    assert "8000 Hz, but --sample-rate is 16000" in fails(*QUANTIZE, "clips", "--sample-rate", 16000)


def photos(*subfolders):
    """A model that names the strongest channel, and two photos of each colour. One is filed wrongly."""
    head = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(head.weight)
    save(nn.Sequential(head, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    for name, colour in zip(subfolders, ("red", "lime", "blue"), strict=False):
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (8, 6), colour).save(f"photos/{name}/1.JPG")
        Image.new("RGB", (6, 9), "lime" if colour == "red" else colour).save(f"photos/{name}/2.png")


@pytest.mark.parametrize("names", [("Zebra", "ant", "bee"), ("0", "1", "02")])
def test_subfolders_give_labels(names):
    photos(*names)
    Path("photos/notes.txt").touch()
    made = jitquant(*QUANTIZE, "photos", "--preset", "imagenet", "--size", "4x5", "--crop", 4, "--json")
    assert made.json["float_top1"] == made.json["quantized_top1"] == 5 / 6
    for printed in ("resized to 4x5", "mean 0.485,0.456,0.406", "float32[1, 3, 4, 4]", "not notes.txt"):
        assert printed in made.err


def test_batches_of_images_keep_their_labels():
    photos("a", "b", "c")
    run = jitquant(*COMPARE, "photos", *PLAIN, "--crop", 6, "--batch-size", 4)
    assert (run.json["calls"], run.json["float_top1"]) == (1, 3 / 4)
    assert "do not fill a batch" in run.err
    assert "pass --crop" in fails(*QUANTIZE, "photos", *PLAIN, "--batch-size", 4)


@pytest.mark.parametrize(("names", "cause"), [(("a", "b"), "has 3 classes"), (("1", "2", "3"), "end at 2")])
def test_subfolders_that_cannot_be_the_classes_give_no_labels(names, cause):
    photos(*names)
    run = jitquant(*COMPARE, "photos", *PLAIN)
    assert run.json["float_top1"] is None and cause in run.err


def test_a_file_of_labels_comes_before_subfolders():
    photos("a", "b", "c")
    Path("y.txt").write_text("0 1 1 1 2 2")
    assert jitquant(*COMPARE, "photos", *PLAIN, "--labels", "y.txt").json["float_top1"] == 1


def test_a_table_labels_photos_by_name_and_not_by_order():
    photos("a", "b", "c")
    Path("y.csv").write_text("file;class-id\nc/2;2\nc/1;2\nb/2;1\nb/1;1\na/2;1\na/1;0\nd/1;0\n")
    assert jitquant(*COMPARE, "photos", *PLAIN, "--labels", "y.csv").json["float_top1"] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "pass --preset imagenet"),
        (("--size", "8"), "need both --mean and --std"),
        (("--preset", "imagenet", "--mean", "123.7,116.3,103.5"), "by 255"),
        (("--preset", "imagenet", "--mean", "0.5"), "must both have three values"),
        (("--preset", "imagenet", "--size", "8,8"), "480x640"),
        (("--mean", "0,5", "--std", "1"), "takes three numbers"),
        (("--mean", "0", "--std", "0"), "cannot be 0"),
        (("--mean", "0", "--std", "1/255"), "float32[1, 1, 6, 8], which the model rejects"),
        ((*PLAIN, "--sample-rate", "8000"), "flags for WAV files, but the inputs have none"),
    ],
)
def test_preprocessing_is_never_guessed(flags, cause):
    photos("a")
    assert cause in fails(*QUANTIZE, "photos", *flags)
