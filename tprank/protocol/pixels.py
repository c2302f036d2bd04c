"""What an image file means: one upright picture in 8-bit sRGB, as a viewer would show it on a white page."""

import contextlib
import io
import re
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from tprank.protocol import limits

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows many more, some of which it hands to other programs."""

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""`ImageOps.exif_transpose` also writes the EXIF back, which fails where any other tag is damaged."""

_PREVIEW = 1  # the bit of a TIFF's NewSubfileType that marks a smaller copy of another image
_MOST_PREVIEWS = 32
_WHITE_IS_ZERO = 0
_LEAST_RANGE = 1 / 16  # 12 bits in a sample of 16
_SRGB_GAMMA = 1 / 2.2
_TO_EIGHT_BITS = "scale it to 8 bits as it should be seen"


def decode(file: bytes) -> Image.Image:
    """The picture in an untrusted file. Raises only ValueError, and reads no pixel of an image too large."""
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
    except UnidentifiedImageError:
        if file.startswith(tuple(TiffImagePlugin.PREFIXES)):
            raise ValueError(
                "the image is a TIFF file that is cut short, or whose samples Pillow can't read, such as colours in "
                "floats or many channels; save it as an 8-bit PNG"
            ) from None
        raise ValueError(
            f"this is not an image file of a known format ({', '.join(FORMATS)}); convert it to one"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(
            f"the image has more than the limit of {limits.IMAGE_PIXELS:,} pixels; scale it down"
        ) from None
    except Exception as error:
        raise _damaged(error) from None
    return flatten(image)


def flatten(image: Image.Image) -> Image.Image:
    """The picture in an image that Pillow holds. Raises only ValueError. The result may be `image` itself."""
    _check_size(*image.size)
    _require_one_picture(image)
    is_narrowed = any(re.search(r";16[BLN]", str(tile[3])) for tile in getattr(image, "tile", ()))
    with _reading():
        image.load()
    turn = None
    with contextlib.suppress(Exception):  # viewers show a photo whose EXIF is damaged
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    shown = _eight_bits(image, is_narrowed)
    try:
        shown = _on_page(shown, image.info)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"the image's mode, {image.mode}, can't be converted to RGB: {str(error)[:100]!r}") from None
    if isinstance(image, TiffImageFile):
        shown = _square_pixels(shown, image)
    return shown if turn is None else shown.transpose(turn)


def _check_size(width: int, height: int) -> None:
    size = f"the image has {width:,} by {height:,} pixels"
    if width * height > limits.IMAGE_PIXELS:
        raise ValueError(f"{size}; the limit is {limits.IMAGE_PIXELS:,}; scale it down")
    if not 0 < max(width, height) <= limits.IMAGE_ASPECT * min(width, height):
        raise ValueError(f"{size}; one side may be at most {limits.IMAGE_ASPECT} times the other")


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise _damaged(error) from None


def _damaged(error: Exception) -> ValueError:
    return ValueError(f"the image is damaged or cut short: {str(error)[:100]!r}")


def _require_one_picture(image: Image.Image) -> None:
    """Refuses a file of which the model would see only a part, unless the caller has moved to a frame of it."""
    if isinstance(image, TiffImageFile):
        if 0 in image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES, ()):
            raise ValueError("the image has further channels, which the model can't see; save it as RGB")
        if _is_preview(image) and not image.tell():
            raise ValueError("the file begins with a preview, as a camera's raw file does; export it as JPEG or PNG")
    # The further frames of a camera's JPEG (MPO) are previews, gain maps or the other eye's view of the same picture.
    if image.format == "MPO" or image.tell():
        return
    with _reading():
        has_more = _has_more_pages(image) if isinstance(image, TiffImageFile) else _is_animated(image)
    if has_more:
        raise ValueError(
            "the image has several pages or frames, and the model would see only the first; send each one that it "
            "should see as an image of its own (PIL.ImageSequence.all_frames gives them)"
        )


def _is_animated(image: Image.Image) -> bool:
    try:
        return bool(getattr(image, "is_animated", False))
    except ValueError:  # the caller has closed its GIF, and so kept the one frame that it loaded
        return False


def _is_preview(image: TiffImageFile) -> bool:
    return image.tag_v2.get(ExifTags.Base.NewSubfileType) == _PREVIEW


def _has_more_pages(image: TiffImageFile) -> bool:
    """Whether anything follows a TIFF's first page but thumbnails of it, or the levels of its pyramid."""
    if not image.is_animated:
        return False
    try:
        for frame in range(1, _MOST_PREVIEWS):
            image.seek(frame)
            if not _is_preview(image):
                break
    except EOFError:
        return False
    finally:
        image.seek(0)
    return True


def _eight_bits(image: Image.Image, is_narrowed: bool) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which turns a 16-bit scan white.

    `is_narrowed` says that the file has 16-bit samples. Of colours, Pillow has then kept each one's high byte.
    """
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        if is_narrowed and np.asarray(image.convert("RGB")).max() < 256 * _LEAST_RANGE and not _is_mask(image):
            raise ValueError(
                f"the image's 16-bit values are all below 4,096, and would be nearly black; {_TO_EIGHT_BITS}"
            )
        return image
    values = np.asarray(image)
    darkest, lightest = values.min(), values.max()
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    # Only 16-bit modes state their range. The others get the smallest of the usual ones that holds them.
    stated = 2 ** tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0] - 1
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (stated,))
    white = next((white for white in whites if darkest >= 0 and lightest <= white), None)
    if white is None:
        raise ValueError(f"the image's values, {darkest:g} to {lightest:g}, are no shades of grey; {_TO_EIGHT_BITS}")
    if 0 < lightest < white * _LEAST_RANGE:
        raise ValueError(
            f"the image's values, {darkest:g} to {lightest:g}, would be nearly black where white is {white:,}; "
            f"{_TO_EIGHT_BITS}"
        )
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        grey = 255 - grey
    shown = Image.fromarray(grey)
    if (clear := image.info.get("transparency")) is not None:
        shown.putalpha(Image.fromarray(values != clear))
    return shown


def _is_mask(image: Image.Image) -> bool:
    """Whether the picture is in the alpha channel, as that of black ink on a clear sheet is."""
    return "A" in image.getbands() and len(set(image.getchannel("A").getextrema())) > 1


def _on_page(image: Image.Image, info: dict[str | tuple[int, int], object]) -> Image.Image:
    """The image in sRGB, laid on a page if it has transparency. `info` is that of its file."""
    if not image.has_transparency_data:
        return _srgb(image, info)
    is_grey = Image.getmodebase(image.mode) == "L"
    image = image.convert("RGBA")
    ink, alpha = _srgb(image.convert("L" if is_grey else "RGB"), info), image.getchannel("A")
    page = Image.new("RGB", image.size, "grey" if _vanishes_on_white(ink, alpha) else "white")
    ink.putalpha(alpha)
    return Image.alpha_composite(page.convert("RGBA"), ink).convert("RGB")


def _vanishes_on_white(ink: Image.Image, alpha: Image.Image) -> bool:
    """Whether a tenth or more of the drawing's outline is white, as in a logo or a plot for a dark page."""
    clear = np.pad(np.asarray(alpha) < 32, 1)
    beside_clear = clear[:-2, 1:-1] | clear[2:, 1:-1] | clear[1:-1, :-2] | clear[1:-1, 2:]
    outline = np.asarray(ink)[beside_clear & ~clear[1:-1, 1:-1]]
    return bool(len(outline) and (outline.min(1) >= 240).mean() >= 0.1)


def _srgb(image: Image.Image, info: dict[str | tuple[int, int], object]) -> Image.Image:
    """An opaque image's colours, by its ICC profile or a PNG's gamma. Viewers pass over a profile that doesn't fit."""
    profile, gamma = info.get("icc_profile"), info.get("gamma")
    if isinstance(profile, bytes) and profile:
        with contextlib.suppress(OSError, ImageCms.PyCMSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(source).startswith("sRGB"):  # converting would only round
                unpacked = image.convert("RGB") if image.mode == "P" else image
                converted = ImageCms.profileToProfile(
                    unpacked, source, ImageCms.createProfile("sRGB"), outputMode="RGB"
                )
                assert converted is not None
                return converted
    elif isinstance(gamma, float) and gamma > 0 and "srgb" not in info and abs(gamma / _SRGB_GAMMA - 1) > 0.05:
        return image.convert("RGB").point(
            [round(255 * (level / 255) ** (_SRGB_GAMMA / gamma)) for level in range(256)] * 3
        )
    return image if image.mode == "RGB" else image.convert("RGB")


def _square_pixels(shown: Image.Image, file: TiffImageFile) -> Image.Image:
    """A fax has half as many lines to the inch as it has columns, and would be seen squashed."""
    try:
        stretch = float(file.tag_v2[TiffImagePlugin.X_RESOLUTION]) / float(file.tag_v2[TiffImagePlugin.Y_RESOLUTION])
    except (KeyError, TypeError, ZeroDivisionError):
        return shown
    if not 0.25 <= stretch <= 4 or 0.9 < stretch < 1.1:
        return shown
    is_turned = shown.size != (file.tag_v2[TiffImagePlugin.IMAGEWIDTH], file.tag_v2[TiffImagePlugin.IMAGELENGTH])
    stretch = 1 / stretch if is_turned else stretch  # Pillow turns a TIFF upright as it loads it
    size = round(shown.width * max(1, 1 / stretch)), round(shown.height * max(1, stretch))
    _check_size(*size)
    return shown.resize(size)
