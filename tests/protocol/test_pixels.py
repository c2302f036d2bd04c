"""Whatever an image file holds gives the pixels that a viewer shows, or a refusal with its cure."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageSequence, PngImagePlugin, TiffImagePlugin

from tests.pictures import file_of, noise
from tprank.protocol.pixels import decode, flatten

PAGES = [noise(seed).quantize().convert("RGB") for seed in range(3)]


def several(kind):
    first, *others = (page.copy() for page in PAGES)  # saving leaves its options on an image
    return file_of(first, kind, save_all=True, append_images=others, lossless=True)


def tiff(*pages):
    """A file of these pages, each an image and its tags."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, tags in pages:
            image.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
        return file.getvalue()


def retagged(file, tag, old, new):
    """A TIFF with another value for one tag, which Pillow wouldn't write."""
    entry = struct.pack("<HHI", tag, 3, 1)
    assert file.count(entry + struct.pack("<H", old)) == 1
    return file.replace(entry + struct.pack("<H", old), entry + struct.pack("<H", new))


def greys(values, dtype):
    return Image.fromarray(np.array([values] * 2, dtype))


def deep_png(*colour):
    """One pixel in 16-bit RGB, which Pillow can't write."""
    header = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(struct.pack(">B3H", 0, *colour)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def first_row(file):
    return np.asarray(decode(file))[0, :, 0].tolist()


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "WEBP", "PNG"])
def test_several_pages_or_frames_are_refused_and_the_cure_works(kind):
    for attempt in (lambda: decode(several(kind)), lambda: flatten(Image.open(io.BytesIO(several(kind))))):
        with pytest.raises(ValueError, match=r"several pages or frames.*all_frames"):
            attempt()
    opened = Image.open(io.BytesIO(several(kind)))
    assert [flatten(frame).tobytes() for frame in ImageSequence.all_frames(opened)] == [p.tobytes() for p in PAGES]
    opened.seek(1)
    assert flatten(opened).tobytes() == PAGES[1].tobytes()


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "WEBP", "PNG"])
def test_an_image_whose_file_was_closed_is_still_read(tmp_path, kind):
    (tmp_path / "image").write_bytes(file_of(PAGES[0], kind, lossless=True))
    with Image.open(tmp_path / "image") as opened:
        opened.load()
    assert flatten(opened).tobytes() == PAGES[0].tobytes()


def test_a_preview_is_no_further_page_and_never_stands_for_the_picture():
    page, preview = (PAGES[0], {}), (PAGES[0].reduce(2), {254: 1})
    assert decode(tiff(page, preview, preview)).tobytes() == PAGES[0].tobytes()
    assert decode(several("MPO")).tobytes() == decode(file_of(PAGES[0], "JPEG")).tobytes()
    with pytest.raises(ValueError, match="several pages"):
        decode(tiff(page, preview, page))
    with pytest.raises(ValueError, match="begins with a preview"):
        decode(tiff(preview, page))


@pytest.mark.parametrize(
    ("file", "seen"),
    [
        (file_of(greys([0, 25700, 65535], np.uint16), "TIFF"), [0, 100, 255]),
        (retagged(file_of(greys([0, 25700, 65535], np.uint16), "TIFF"), 262, 1, 0), [255, 155, 0]),
        (retagged(file_of(greys([0xF0FF, 0], np.uint16), "TIFF"), 258, 16, 12), [255, 0]),
        (file_of(greys([0, 25700], np.uint16), transparency=0), [255, 100]),
        (file_of(greys([0, 0.2, 1], np.float32), "TIFF"), [0, 51, 255]),
        (file_of(greys([0, 100, 200], np.int32), "TIFF"), [0, 100, 200]),
        (deep_png(25700, 0, 65535), [100]),
    ],
    ids=["16 bits", "white is zero", "12 bits", "a clear grey", "floats", "32 bits", "16-bit colours"],
)
def test_deep_samples_are_scaled_by_their_range(file, seen):
    assert first_row(file) == seen


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (file_of(greys([0, 4095], np.uint16)), "0 to 4095, would be nearly black.*scale it to 8 bits"),
        (deep_png(4095, 255, 0), "nearly black; scale it to 8 bits"),
        (file_of(greys([0, 1.02], np.float32), "TIFF"), "0 to 1.02, would be nearly black"),
        (file_of(greys([-1000, 400], np.int32), "TIFF"), "no shades of grey; scale it"),
        (file_of(greys([np.nan, 1], np.float32), "TIFF"), "no shades of grey"),
        (file_of(Image.new("RGBX", (2, 2)), "TIFF"), "further channels"),
        (retagged(file_of(greys([0, 1], np.float32), "TIFF"), 258, 32, 64), "is a TIFF file.*save it as"),
        (b"%PDF-1.7", "known format.*convert it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_samples_with_no_one_appearance_are_refused(file, cause):
    with pytest.raises(ValueError, match=cause):
        decode(file)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "page"), [(0, 255), (255, 128)])
def test_a_drawing_is_laid_on_a_page_that_shows_it(mode, ink, page):
    image = Image.new("RGBA", (9, 9), (ink, ink, ink, 0))
    ImageDraw.Draw(image).line((4, 0, 4, 8), (ink, ink, ink, 255))
    assert first_row(file_of(image.convert(mode))) == [page] * 4 + [ink] + [page] * 4


def swapped_profile():
    """sRGB with its red and blue primaries exchanged, under another name."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "TIFF")])
def test_colours_are_those_of_the_icc_profile(mode, kind):
    file = file_of(Image.new("RGB", (4, 4), (204, 102, 0)).convert(mode), kind, icc_profile=swapped_profile())
    assert decode(file).getpixel((1, 1)) == pytest.approx((0, 102, 204), abs=1)


def test_srgb_and_a_profile_that_does_not_fit_change_nothing():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for image, profile in [(noise(0), srgb), (noise(0), b"damaged"), (noise(0).convert("L"), swapped_profile())]:
        assert decode(file_of(image, icc_profile=profile)).tobytes() == image.convert("RGB").tobytes()


@pytest.mark.parametrize(("gamma", "seen"), [(45455, 55), (100000, 127)])
def test_a_pngs_gamma_is_applied(gamma, seen):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", gamma))
    assert first_row(file_of(greys([0, 55, 255], np.uint8), pnginfo=chunks)) == [0, seen, 255]


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_every_orientation_is_undone_once(kind):
    upright = np.asarray(noise(0))
    turned = upright.swapaxes(0, 1)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    for orientation, values in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = file_of(Image.fromarray(values), kind, exif=exif, lossless=True)
        np.testing.assert_array_equal(decode(file), upright)


@pytest.mark.parametrize(("orientation", "size"), [(1, (50, 60)), (6, (60, 50))])
def test_a_fax_gets_square_pixels(orientation, size):
    assert decode(file_of(noise(0).convert("1"), "TIFF", dpi=(200, 100), tiffinfo={274: orientation})).size == size


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_file_that_is_cut_short_is_refused(kind):
    files = [file_of(noise(0), kind), *([several(kind)] if kind in ("TIFF", "GIF", "WEBP", "PNG") else [])]
    for file in files:
        with pytest.raises(ValueError, match=r"cut short|several pages"):
            decode(file[: len(file) * 2 // 3])
