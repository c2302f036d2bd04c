"""What an image file means: upright 8-bit RGB, as a viewer would show it on a white page."""

import contextlib
import io

import numpy as np
from PIL import Image, UnidentifiedImageError

from tprank.protocol import limits

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows many more, some of which it hands to other programs."""

_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(file: bytes) -> Image.Image:
    """The first frame of an untrusted file. Raises only ValueError, and reads no pixel of an image too large."""
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"is not an image file of a known format ({', '.join(FORMATS)})") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"has more than the limit of {limits.IMAGE_PIXELS:,} pixels; scale it down") from None
    except Exception as error:
        raise _damaged(error) from None
    return flatten(image)


def flatten(image: Image.Image) -> Image.Image:
    """Raises only ValueError. The result may be `image` itself."""
    _check_size(*image.size)
    try:
        image.load()
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise _damaged(error) from None
    turn = None
    with contextlib.suppress(Exception):  # viewers show a photo whose EXIF is damaged
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    try:
        image = _rgb(_eight_bits(image))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"its mode, {image.mode}, can't be turned into RGB: {str(error)[:100]!r}") from None
    return image if turn is None else image.transpose(turn)


def _check_size(width: int, height: int) -> None:
    if width * height > limits.IMAGE_PIXELS:
        raise ValueError(f"has {width:,} by {height:,} pixels; the limit is {limits.IMAGE_PIXELS:,}; scale it down")
    if not 0 < max(width, height) <= limits.IMAGE_ASPECT * min(width, height):
        raise ValueError(
            f"has {width:,} by {height:,} pixels; one side may be at most {limits.IMAGE_ASPECT} times the other"
        )


def _damaged(error: Exception) -> ValueError:
    return ValueError(f"is damaged or cut short: {str(error)[:100]!r}")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which turns a 16-bit scan white."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return image
    values = np.asarray(image)
    darkest, lightest = values.min(), values.max()
    # Only 16-bit modes state their range. The others get the smallest of the usual ones that holds them.
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((white for white in whites if darkest >= 0 and lightest <= white), None)
    if white is None:
        raise ValueError(f"its values, {darkest:g} to {lightest:g}, are no shades of grey")
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _rgb(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
