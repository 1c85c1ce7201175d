"""The pixels that a model gets of an image file."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from jitquant import QuantizationError
from jitquant.cli import _images
from jitquant.cli._images import PRESETS, ImageDecoder

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype="uint8")
PHOTO, GREY = Image.fromarray(PIXELS), PIXELS[..., 0]
DEEP = np.random.default_rng(0).integers(2**16, size=(6, 8)).astype("<u2")
ORIENTATION, PHOTOMETRIC, PLANAR = 274, 262, 284


def read(name, size=None, crop=None, channels=3):
    """What a model gets, from 0 to 255 and in Pillow's order."""
    decoder = ImageDecoder(size, crop, (0,) * channels, (1 / 255,) * channels)
    return decoder.read(Path(name))[0].permute(1, 2, 0).squeeze(2).numpy()


def pixels_of(image, name="a.png", **options):
    image.save(name, **options)
    return read(name).round()


def oriented(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def upright(image, orientation):
    tagged = image.copy()
    tagged.getexif()[ORIENTATION] = orientation
    return ImageOps.exif_transpose(tagged)


def write_tiff(planes, bits, tags):
    """An uncompressed 6x8 a.tif of a kind that Pillow does not write."""
    offsets = [8 + index * len(planes[0]) for index in range(len(planes))]
    tags = {256: [8], 257: [6], 258: [bits], 273: offsets, 277: [len(planes)], 278: [6], **tags}
    tags[279] = [len(plane) for plane in planes]
    data, entries = b"".join(planes), []
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f"<{len(values)}H", *values)
        if len(packed) > 4:
            packed, data = struct.pack("<I", 8 + len(data)), data + packed
        entries.append(struct.pack("<HHI4s", tag, 3, len(values), packed))
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    Path("a.tif").write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)


def write_png(width, height, bits, *chunks):
    """A grey a.png, from its chunks."""
    header = b"IHDR" + struct.pack(">IIB4x", width, height, bits)
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, *chunks, b"IEND")
    )
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tiff", "a.ppm", "a.webp"])
def test_formats(name):
    assert np.array_equal(pixels_of(PHOTO, name, lossless=True), PIXELS)


def test_a_photo_taken_sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(pixels_of(PHOTO, "a.jpg", exif=exif), np.rot90(pixels_of(PHOTO, "b.jpg"), -1))


@pytest.mark.parametrize(
    ("image", "want"),
    [
        (Image.fromarray(GREY), np.dstack([GREY] * 3)),
        (Image.fromarray(GREY.astype("uint16") * 257), np.dstack([GREY] * 3)),
        (PHOTO.quantize(), PIXELS),
        (PHOTO.convert("RGBA"), PIXELS),
        (PHOTO.convert("CMYK"), PIXELS),
        (Image.new("LA", (8, 6), (0, 51)), np.full((6, 8, 3), 204)),
    ],
    ids=["grey", "16 bits", "palette", "alpha", "CMYK", "translucent"],
)
def test_modes(image, want):
    assert np.array_equal(pixels_of(image, "a.tiff" if image.mode == "CMYK" else "a.png"), want)


def test_a_transparent_colour_of_a_palette_is_white():
    assert (pixels_of(Image.new("P", (2, 2)), "a.gif", transparency=0) == 255).all()


def test_the_imagenet_preset():
    pixels = np.random.default_rng(0).integers(256, size=(300, 451, 3), dtype="uint8")
    Image.fromarray(pixels).save("a.bmp")
    whole = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    resized = nn.functional.interpolate(whole, (256, 384), mode="bilinear", antialias=True)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    want = (resized[..., 16:240, 80:304] - mean) / std
    torch.testing.assert_close(PRESETS["imagenet"].read(Path("a.bmp")), want, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_text("<html>Not found</html>"), "is not an image"),
        (lambda path: PHOTO.save(path) or path.write_bytes(path.read_bytes()[:100]), "truncated"),
        (lambda path: PHOTO.convert("F").save(path, "TIFF"), "no known range"),
        (PHOTO.save, "is 6x8, too small to crop to 7x7"),
    ],
)
def test_bad_images(write, cause):
    write(Path("a.png"))
    with pytest.raises(QuantizationError, match=rf"a\.png.*{cause}"):
        ImageDecoder(None, (7,), (0,), (1,)).read(Path("a.png"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiff_is_turned_upright_once(orientation, compression):
    for mode in ("1", "L", "P", "RGB", "RGBA", "CMYK"):
        image = PHOTO.convert(mode)
        got = pixels_of(image, "a.tif", exif=oriented(orientation), compression=compression)
        assert np.array_equal(got, upright(image, orientation).convert("RGB")), mode


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("size", "resized"), [((20,), 20), ((90,), 90), ((23, 70), None), (None, 41)])
def test_bands_give_what_resizing_and_cropping_the_upright_image_does(
    orientation, size, resized, monkeypatch
):
    monkeypatch.setattr(_images, "_BAND_PIXELS", 200)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(41, 67, 3), dtype="uint8"))
    image.save("a.png", exif=oriented(orientation))
    whole = upright(image, orientation)
    width, height = (side * resized // 41 for side in whole.size) if resized else size[::-1]
    top, left = round((height - 13) / 2), round((width - 18) / 2)
    want = np.array(whole.resize((width, height), Image.Resampling.BILINEAR))
    assert np.abs(read("a.png", size, (13, 18)) - want[top : top + 13, left : left + 18]).max() < 1.01


def exif_of(*entries):
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    "odd",
    [
        (282, 2, 3, b"72"),
        (296, 2, 2, b"2"),
        (305, 3, 1, b"\1"),
        (34665, 4, 1, b"\xff\xff"),
        (34853, 2, 2, b"x"),
    ],
    ids=[
        "text for a fraction",
        "text for a number",
        "number for text",
        "lost directory",
        "text for an offset",
    ],
)
def test_an_odd_exif_tag_changes_nothing(name, odd):
    got = pixels_of(PHOTO, name, exif=exif_of((ORIENTATION, 3, 1, b"\6"), odd))
    assert np.array_equal(got, np.rot90(pixels_of(PHOTO, name), -1))


@pytest.mark.parametrize(
    "exif",
    [
        b"Exif\0\0nonsense",
        exif_of((ORIENTATION, 2, 2, b"6")),
    ],
    ids=["no directory", "text"],
)
def test_an_orientation_that_cannot_be_read_is_warned_of(exif):
    with pytest.warns(UserWarning, match=r"a\.png has damaged metadata"):
        assert np.array_equal(pixels_of(PHOTO, exif=exif), PIXELS)


@pytest.mark.parametrize("maximum", [1023, 65535])
def test_a_pgm_of_more_than_8_bits(maximum):
    values = DEEP & maximum
    Path("a.pgm").write_bytes(b"P5 8 6 %d\n" % maximum + values.astype(">u2").tobytes())
    Path("b.pgm").write_text(f"P2 8 6 {maximum}\n" + " ".join(map(str, values.flat)))
    for name in ("a.pgm", "b.pgm"):
        np.testing.assert_allclose(read(name, channels=1), values / maximum * 255, atol=0.01)


def test_grey_of_16_bits_keeps_its_precision_and_its_transparent_value():
    Image.fromarray(DEEP).save("a.png", transparency=int(DEEP[0, 0]))
    want = np.where(DEEP[0, 0] == DEEP, 255, DEEP / 257)
    np.testing.assert_allclose(read("a.png", channels=1), want, atol=0.001)


TWELVE_BITS = np.packbits((DEEP[..., None] >> np.arange(11, -1, -1)) & 1).tobytes()


@pytest.mark.parametrize(
    ("planes", "bits", "tags", "want"),
    [
        ([(~DEEP).tobytes()], 16, {PHOTOMETRIC: [0]}, DEEP / 257),
        ([DEEP.tobytes()], 16, {PHOTOMETRIC: [1], ORIENTATION: [8]}, np.rot90(DEEP / 257)),
        ([TWELVE_BITS], 12, {PHOTOMETRIC: [1]}, (DEEP & 4095) / 4095 * 255),
        ([(~GREY).tobytes()], 8, {PHOTOMETRIC: [0]}, GREY),
        ([(~GREY).tobytes()], 8, {PHOTOMETRIC: [0], PLANAR: [2]}, GREY),
        ([DEEP.tobytes()] * 3, 16, {PHOTOMETRIC: [2], PLANAR: [2]}, DEEP >> 8),
    ],
    ids=[
        "white is zero, 16",
        "rotated, 16",
        "12 bits",
        "white is zero",
        "white is zero, planar",
        "planar RGB",
    ],
)
def test_kinds_of_tiff(planes, bits, tags, want):
    write_tiff(planes, bits, tags)
    np.testing.assert_allclose(read("a.tif", channels=1), want, atol=0.001)


@pytest.mark.parametrize(
    ("planes", "tags", "cause"),
    [
        (1, {PHOTOMETRIC: [1], 339: [2]}, "signed"),
        (1, {}, "whether 0 is black or white"),
        (1, {PHOTOMETRIC: [1], 254: [1]}, "only a preview"),
        (1, {PHOTOMETRIC: [3], 320: [*range(256)] * 3}, "palette has 8 bits"),
        (2, {PHOTOMETRIC: [1], PLANAR: [2], 338: [2]}, "separate planes"),
        (1, {PHOTOMETRIC: [1], 273: [60000]}, "truncated"),
    ],
)
def test_a_tiff_that_would_be_misread_is_refused(planes, tags, cause):
    write_tiff([GREY.tobytes()] * planes, 8, tags)
    with pytest.raises(QuantizationError, match=cause):
        read("a.tif")


def test_a_transparent_grey_of_4_bits_is_refused():
    write_png(2, 1, 4, b"tRNS\0\3", b"IDAT" + zlib.compress(b"\0\x34"))
    with pytest.raises(QuantizationError, match=r"a\.png.*transparent colour"):
        read("a.png")


@pytest.mark.parametrize("height", [12_501, 100_000])
def test_the_limit_on_pixels_is_checked_before_decoding(height):
    write_png(20_000, height, 8, b"IDAT")
    with pytest.raises(QuantizationError, match=r"a\.png has more than the limit of 250 megapixels"):
        read("a.png")


@pytest.fixture
def allocated(monkeypatch):
    """The pixels in each image that Pillow has made."""
    counts, setter = [], Image.Image.im.fset
    recording = Image.Image.im.setter(
        lambda self, im: (counts.append(im.size[0] * im.size[1]), setter(self, im))
    )
    monkeypatch.setattr(Image.Image, "im", recording)
    return counts


@pytest.mark.filterwarnings("error")
def test_a_photo_of_200_megapixels_is_decoded_small(allocated):
    # libjpeg fills in the rows that the data does not reach with mid-grey.
    small = io.BytesIO()
    Image.new("L", (24, 16), 128).save(small, "JPEG")
    sides = struct.pack(">BHH", 8, 16, 24), struct.pack(">BHH", 8, 12240, 16320)
    Path("a.jpg").write_bytes(small.getvalue().replace(*sides))
    assert np.array_equal(read("a.jpg", (256,), (224,)).round(), np.full((224, 224, 3), 128))
    assert max(allocated) == 12240 * 16320 / 64


@pytest.mark.parametrize("orientation", [1, 7])
def test_a_jpeg_that_is_decoded_small_keeps_its_geometry(orientation):
    image = PHOTO.resize((1003, 757), Image.Resampling.BICUBIC)
    image.save("a.jpg", quality=95, exif=oriented(orientation))
    with Image.open("a.jpg") as saved:
        ImageOps.exif_transpose(saved).save("a.bmp")
    assert np.abs(read("a.jpg", (30,), (24,)) - read("a.bmp", (30,), (24,))).max() < 4


def test_a_strip_is_resized_only_where_it_is_kept(allocated):
    Image.new("L", (20_000, 2), 9).save("a.png")
    assert np.array_equal(read("a.png", (256,), (224,)).round(), np.full((224, 224, 3), 9))
    assert max(allocated) == 224 * 224
    with pytest.raises(QuantizationError, match="would become 256x2560000, more than the limit"):
        read("a.png", (256,))
