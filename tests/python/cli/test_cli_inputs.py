"""The forms that inputs are saved in, read through `jitquant compare`."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import ConvNet, fails, jitquant, mlp, save
from safetensors.torch import save_file
from torch import Tensor, nn

COMPARE = ("compare", "model.pt", "model.pt", "--inputs")
QUANTIZE = ("quantize", "model.pt", "-o", "out.pt", "--inputs")
RANDOM = torch.Generator().manual_seed(0)
X = torch.randn(4, 3, 8, 8, generator=RANDOM)
IDS = torch.randint(50, (4, 5), generator=RANDOM)
MASK = torch.rand(4, 5, generator=RANDOM)
LABELS = torch.arange(4)


class Image(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.net, self.offset = ConvNet(), offset

    def forward(self, image: Tensor) -> Tensor:
        return self.net(image) + self.offset


class Text(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.table, self.offset = nn.Embedding(50, 8), offset

    def forward(self, ids: Tensor, mask: Tensor, shift: float = 0.0, gain: int = 1) -> Tensor:
        assert ids.dim() == 2
        return gain * (self.table(ids) * mask.unsqueeze(2)).sum(1) + shift + self.offset


class Features(nn.Module):
    def forward(self, features: dict[str, Tensor]) -> Tensor:
        return features["a"] @ features["b"].t()


class Pyramid(nn.Module):
    def forward(self, levels: list[Tensor]) -> Tensor:
        return torch.cat(levels, 1)


def assert_read(kind, whole, path, *flags, calls=4):
    """Compares two models that differ by 1, so that the SQNR shows which values they were given."""
    for name, offset in (("model.pt", 0.0), ("other.pt", 1.0)):
        torch.manual_seed(0)
        want = save(kind(offset), name)(*whole) - offset
    run = jitquant("compare", "model.pt", "other.pt", "--inputs", path, *flags, "--json")
    assert run.json["calls"] == calls
    assert run.json["sqnr"] == pytest.approx(10 * want.var(correction=0).log10().item(), abs=1e-4)
    return run


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "wb") as file:
        if name.lower().endswith(".npy"):
            np.save(file, content)
        elif name.endswith(".npz"):
            np.savez(file, **content) if isinstance(content, dict) else np.savez_compressed(file, *content)
        elif name.endswith(".pt"):
            torch.save(content, file)
    if name.endswith(".safetensors"):
        save_file(content, name)
    return name


IMAGE_FILES = {
    "batch.npy": X.numpy(),
    "float64.npy": X.double().numpy(),
    "long-double.npy": X.numpy().astype(np.longdouble),
    "sparse.pt": X.to_sparse(),
    "big-endian-fortran.npy": np.asfortranarray(X.numpy().astype(">f8")),
    "stacked.npy": X[:, None].numpy(),
    "données d'été/mes images.NPY": X.numpy(),
    "named.npz": {"image": X},
    "other-name.npz": {"pixels": X},
    "with-labels.npz": {"labels": LABELS, "image": X},
    "one-array-a-sample.npz": list(X),
    "named.safetensors": {"image": X},
    "numbered.safetensors": {f"sample_{i}": x.clone() for i, x in enumerate(X.split(1))},
    "tensor.pt": X.clone().requires_grad_(),
    "list.pt": list(X.split(1)),
    "unbatched-list.pt": list(X),
    "tuples.pt": [(x,) for x in X.split(1)],
    "dicts.pt": [{"image": x} for x in X.split(1)],
}
TEXT_FILES = {
    "named.npz": {"mask": MASK, "ids": IDS},
    "positional.npz": [IDS, MASK],
    "uint16.npz": {"ids": IDS.numpy().astype("uint16"), "mask": MASK},
    "named.safetensors": {"mask": MASK, "ids": IDS},
    "tuple.pt": (IDS, MASK),
    "collated-batch.pt": [IDS, MASK],
    "dict.pt": {"mask": MASK, "ids": IDS},
    "tuples.pt": list(zip(IDS.split(1), MASK.split(1), strict=True)),
    "unbatched-lists.pt": [[ids, mask] for ids, mask in zip(IDS, MASK, strict=True)],
}


@pytest.mark.parametrize("name", IMAGE_FILES)
def test_one_argument(name):
    assert_read(Image, [X], write(name, IMAGE_FILES[name]))


@pytest.mark.parametrize("name", TEXT_FILES)
def test_several_arguments(name):
    assert_read(Text, [IDS, MASK], write(name, TEXT_FILES[name]))


@pytest.mark.parametrize("gain", [np.array(3), np.array([3.0]), np.full(4, 3)])
def test_numbers_are_passed_as_numbers_and_defaults_fill_gaps(gain):
    assert_read(Text, [IDS, MASK, 0.0, 3], write("x.npz", {"ids": IDS, "mask": MASK, "gain": gain}))


def test_folder_of_mixed_files():
    write("a b/1.npy", X[:1])
    write("a b/2.pt", X[1:2])
    write("a b/cats/3.npz", {"image": X[2:3]})
    write("a b/4.safetensors", {"image": X[3:]})
    Path("a b/README.txt").write_text("not an input")
    Path("a b/preview.png").write_text("nor is this, without flags for images")
    Path("a b/._1.npy").write_text("what macOS leaves on a foreign disk")
    assert_read(Image, [X], "a b")


def test_linked_subfolders_are_read_once():
    write("in/1.npy", X[:1])
    write("elsewhere/2.npy", X[1:2])
    os.symlink("../elsewhere", "in/more")
    os.symlink("../in", "elsewhere/back")
    assert_read(Image, [X[:2]], "in", calls=2)


def test_a_pt_file_that_was_zipped_again():
    with zipfile.ZipFile(write("plain.pt", X)) as plain, zipfile.ZipFile("x.pt", "w") as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    assert_read(Image, [X], "x.pt")


def test_files_are_read_in_natural_order():
    class InOrder(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = -1

        def forward(self, x: Tensor) -> Tensor:
            assert int(x) != 2 or self.last != 10
            self.last = int(x)
            return x

    save(InOrder())
    for number in (1, 2, 3, 10):
        write(f"in/{number}.npy", np.full(1, number, "float32"))
    assert jitquant(*COMPARE, "in", "--json").json["calls"] == 4


def test_one_image_without_a_batch_axis():
    assert_read(Image, [X[:1]], write("x.npy", X[0]), calls=1)


def test_batch_size_leaves_out_a_short_batch():
    run = assert_read(Image, [X[:3]], write("x.npy", X), "--batch-size", 3, calls=1)
    assert "do not fill a batch of 3" in run.err


def test_keys_settle_names_that_differ():
    path = write("x.npz", {"attention_mask": MASK, "input_ids": IDS, "labels": LABELS})
    assert_read(Text, [IDS, MASK], path, "--keys", "input_ids, attention_mask")
    message = fails(*QUANTIZE, path)
    assert all(part in message for part in ("attention_mask", "forward(ids: Tensor, mask: Tensor", "--keys"))
    assert "no key 'tokens'" in fails(*QUANTIZE, path, "--keys", "tokens,attention_mask")


def test_keys_drop_the_labels_of_a_data_loader():
    path = write("x.pt", [[x, y] for x, y in zip(X.split(2), LABELS.split(2), strict=True)])
    assert_read(Image, [X], path, "--keys", "0", calls=2)
    assert "--keys 0" in fails(*QUANTIZE, path)


@pytest.mark.parametrize(
    ("model", "name", "content"),
    [(Features, "x.npz", {"a": MASK[:1], "b": MASK}), (Pyramid, "x.pt", [MASK[:1], MASK[:1, :2]])],
)
def test_argument_that_is_a_container(model, name, content):
    save(model())
    assert jitquant(*COMPARE, write(name, content), "--json").json["calls"] == 1


def test_first_axis_that_may_be_time_is_not_guessed():
    save(nn.LSTM(8, 8), example=torch.randn(5, 1, 8))
    path = write("x.npy", torch.randn(5, 1, 8))
    message = fails(*QUANTIZE, path)
    assert "--layout batch" in message
    assert "--layout whole" in message
    for layout, calls in (("whole", 1), ("batch", 5)):
        assert jitquant(*COMPARE, path, "--layout", layout, "--json").json["calls"] == calls


def test_wrong_shape_names_both_shapes(convnet):
    message = fails(*QUANTIZE, write("x.npy", torch.randn(6, 16, 16, 3)))
    assert "float32[6, 16, 16, 3]" in message
    assert "float32[1, 3, 16, 16]" in message


def test_wrong_shape_for_a_scripted_model():
    save(mlp())
    message = fails(*QUANTIZE, write("x.npy", torch.randn(6, 100)))
    assert "float32[6, 100]" in message
    assert "128x256" in message


def test_wrong_dtype(convnet):
    message = fails(*QUANTIZE, write("x.npy", np.zeros((6, 3, 16, 16), "uint8")))
    assert "uint8[6, 3, 16, 16]" in message
    assert "float32" in message


@pytest.mark.parametrize("command", [COMPARE, QUANTIZE])
def test_bad_file_among_good_ones_is_named(convnet, command):
    for index in range(5):
        write(f"in/{index}.npy", torch.randn(1, 2 if index == 3 else 3, 16, 16))
    assert "3.npy" in fails(*command, "in")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", np.zeros((0, 3, 16, 16)), "no inputs"),
        ("x.pt", [], "no inputs"),
        ("x.npy", np.array(["a", "b"]), "not of numbers"),
        ("x.npy", np.array([X.numpy(), None], object), "pickled Python objects"),
        ("x.npz", {"image": np.array([X.numpy(), None], object)}, "pickled Python objects"),
        ("x.csv", None, "expected a .npy"),
        ("x.pt", "text", "rejects"),
        ("x.pt", X.to("meta"), "has no values"),
        ("x.pt", torch.nested.nested_tensor([X[0], X[1, :2]]), "nested"),
        (
            "x.pt",
            torch.zeros(2, 3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
            "cannot be made",
        ),
    ],
)
def test_unusable_content(convnet, name, content, message):
    assert message in fails(*QUANTIZE, write(name, content))


@pytest.mark.parametrize("name", ["batch.npy", "named.npz", "named.safetensors", "tensor.pt"])
def test_truncated_file(convnet, name):
    os.truncate(write(name, IMAGE_FILES[name]), 1000)
    assert name in fails(*QUANTIZE, name)


def test_array_that_claims_an_absurd_shape(convnet):
    with zipfile.ZipFile("x.npz", "w") as archive, archive.open("image.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3, 16, 16)}
        np.lib.format.write_array_header_1_0(file, header)
    assert "claims more data" in fails(*QUANTIZE, "x.npz")


def test_missing_inputs(convnet):
    os.mkdir("photos")
    Path("photos/cat.txt").touch()
    assert "no inputs in photos" in fails(*QUANTIZE, "photos")
    assert "No such file" in fails(*QUANTIZE, "nowhere")
    assert "is a TorchScript model" in fails(*QUANTIZE, "model.pt")


def test_pickled_code_does_not_run(convnet):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, ("ran",)

    assert "pickled code is not run" in fails(*QUANTIZE, write("x.pt", [MakesFolder()]))
    assert not Path("ran").exists()
