"""A prompt's image files to tiles and placeholder tokens, as the model's own processor makes them."""

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from tprank.batch import Capacity, Floats
from tprank.engine.sequence import Placements, Tile
from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.protocol import limits, pixels
from tprank.terminal import one_line
from tprank.weights.files import PROCESSOR_FILES

logger = logging.getLogger(__name__)

_SPLITTING = ("Idefics3", "SmolVLM")
_WHOLE = ("CLIP", "Llava", "Siglip")
_ANY_SIZE = ("Qwen2VL",)
"""Image processors, by name: those that cut an image into squares, scale it to one, or keep its shape."""


@dataclass(frozen=True, eq=False)
class Picture:
    """The ids that stand for one image. Each tile comes with its place among them."""

    ids: list[int]
    tiles: Placements


class ImageProcessor:
    """Pillow's side of transformers' processors, which needs no torchvision. One thread at a time may use it."""

    def __init__(self, folder: Path, hf_tokenizer: Any, tokenizer: ModelTokenizer, capacity: Capacity) -> None:
        assert capacity.tiles
        self._tokenizer = tokenizer
        self._tiles = capacity.tiles
        self._max_context = capacity.max_context
        self._known: WeakValueDictionary[bytes, Tile] = WeakValueDictionary()
        tuned = Path(hf_tokenizer.name_or_path)  # a LoRA adapter's folder, if it has a tokenizer
        folder = tuned if any((tuned / name).exists() for name in PROCESSOR_FILES) else folder
        self._processor, self.chat_template = _load(folder)
        self._splits = _kind(self._processor) in _SPLITTING
        self._frame = getattr(hf_tokenizer, "fake_image_token", "<fake_token_around_image>")
        self._overview = getattr(hf_tokenizer, "global_image_token", "<global-img>")
        self.placeholder: str = hf_tokenizer.convert_ids_to_tokens(self._tiles.placeholder) or ""
        if tokenizer.encode(self.placeholder * 2, special=False) != [self._tiles.placeholder] * 2:
            raise StartupError(f"the tokenizer in {folder} has no special token {self._tiles.placeholder} for images")
        try:
            self._levels = _levels(self._processor)
            self._bound(capacity.image_pixels)
            self._picture(Image.new("RGB", (90, 60) if self._tiles.squares == 1 else (self._tiles.side,) * 2))
        except Exception as error:  # transformers has no one error for settings that contradict each other
            raise StartupError(
                f"the image processor in {folder} doesn't fit its model: {one_line(str(error))}"
            ) from None
        if getattr(self._processor, "do_center_crop", False) and not self._processor.do_pad:
            logger.warning(
                "this model sees only the central square of an image, as it was trained to: pad an image to a square "
                "to show it all"
            )

    def describe(self) -> dict[str, Any]:
        return {"placeholder": self.placeholder, "tile_pixels": self._tiles.side, "tile_tokens": self._tiles.tokens}

    def _bound(self, pixels: int | None) -> None:
        """Have the processor scale images to no more than this, and than the tower has room for."""
        processor, side = self._processor, self._tiles.side
        if (_kind(processor) in _ANY_SIZE) != self._tiles.mrope:
            raise ValueError(f"a {_kind(processor)} processor and this vision encoder disagree on dynamic resolution")
        if self._tiles.mrope:
            self._most_pixels = min(processor.size.longest_edge, self._tiles.squares * side**2)
            if self._most_pixels < min(pixels or math.inf, processor.size.longest_edge) - side**2:
                logger.warning(
                    "larger images are scaled to %s pixels, not to the model's %s: --max-image-pixels sets that",
                    *(f"{self._most_pixels:,}", f"{processor.size.longest_edge:,}"),
                )
        elif self._splits and pixels:
            edge = min(processor.size.longest_edge, math.isqrt(pixels) // side * side)
            processor.size, processor.do_resize = replace(processor.size, longest_edge=edge), True

    def expand(self, ids: list[int], files: list[bytes], truncate: bool) -> "MultimodalPrompt":
        """The prompt with each of its placeholders replaced by the ids of an image."""
        if len(files) > limits.IMAGES:
            raise InvalidRequest(f"there are {len(files):,} images; the limit is {limits.IMAGES}", "images")
        positions = [position for position, token in enumerate(ids) if token == self._tiles.placeholder]
        if len(positions) != len(files):
            found = f"{len(positions)} {self.placeholder}"
            raise InvalidRequest(f"there are {len(files)} images, but the prompt has {found}; each needs one", "images")
        ids, length = list(ids), 0
        pictures: list[tuple[int, Picture]] = []
        seen: dict[bytes, Picture] = {}
        for index in reversed(range(len(files))):
            if length > self._max_context:
                if truncate:  # it would drop the others anyway
                    break
                raise InvalidRequest(
                    f"the last {len(pictures)} images take {length:,} tokens, and the context holds "
                    f"{self._max_context:,}; send fewer",
                    "images",
                )
            file, position = files[index], positions[index]
            try:
                picture = seen[file] = seen.get(file) or self._picture(pixels.decode(file))
            except ValueError as error:
                raise InvalidRequest(f"item {index}: {error}", "images") from None
            pictures.append((len(ids) - position - 1, picture))
            ids[position : position + 1] = picture.ids
            length += len(picture.ids)
        return MultimodalPrompt(ids, pictures[::-1], self._tokenizer.bos_id)

    def _picture(self, image: Image.Image) -> Picture:
        """An image's tokens and tiles. Raises ValueError."""
        if self._tiles.mrope:
            tile = self._tile(np.asarray(self._scaled(image.convert("RGB"))).transpose(2, 0, 1))
            return Picture([self._tiles.placeholder] * tile.tokens, ((0, tile),))
        run = self.placeholder * self._tiles.tokens
        unscaled = {"do_rescale": False, "do_normalize": False}  # a queued tile takes a quarter of the memory
        if self._splits:
            result = self._processor([image], **unscaled, do_pad=False, return_row_col_info=True)
            squares, rows, columns = result["pixel_values"][0], result["rows"][0][0], result["cols"][0][0]
            grid = "".join(
                "".join(f"{self._frame}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns)) + "\n"
                for row in range(rows)
            )
            text = (grid and f"{grid}\n") + f"{self._frame}{self._overview}{run}{self._frame}"
        else:
            if self._processor.do_pad and max(image.size) ** 2 > limits.IMAGE_PIXELS:
                raise ValueError(
                    f"this model pads the image to a square, which exceeds the limit of {limits.IMAGE_PIXELS:,} pixels"
                )
            squares, text = self._processor([image], **unscaled)["pixel_values"], run
        ids = self._tokenizer.encode(text, special=False)
        self._tokenizer.check(ids, "images")
        starts = [position for position, token in enumerate(ids) if token == self._tiles.placeholder][
            :: self._tiles.tokens
        ]
        return Picture(ids, tuple(zip(starts, map(self._tile, squares), strict=True)))

    def _scaled(self, image: Image.Image) -> Image.Image:
        """The image scaled to the nearest whole squares, within the least and the most pixels."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        if not self._processor.do_resize:
            return image
        for least in (self._processor.size.shortest_edge, 1):  # growing to the least may pass the most
            height, width = smart_resize(image.height, image.width, self._tiles.side, least, self._most_pixels)
            if height * width <= self._most_pixels:
                return image.resize((width, height), self._processor.resample)
        raise ValueError(f"the image is too long and thin to fit in {self._most_pixels:,} pixels (--max-image-pixels)")

    def _tile(self, pixels: Any) -> Tile:
        """Requests that are open together share the memory of a tile that they all have."""
        pixels, side, most = np.ascontiguousarray(pixels), self._tiles.side, self._tiles.squares
        down, across = (size // side for size in pixels.shape[-2:])
        if pixels.shape != (3, down * side, across * side) or not 0 < down * across <= most or pixels.dtype != np.uint8:
            taken = f"up to {most:,} squares of " * (most > 1) + str([3, side, side])
            raise ValueError(f"the processor makes a tile of {list(pixels.shape)}, and the model takes {taken}")
        digest, squares = hashlib.sha256(down.to_bytes(4) + pixels.tobytes()).digest(), down * across
        return self._known.setdefault(digest, Tile(digest, pixels, self._levels, squares * self._tiles.tokens, squares))


@dataclass(frozen=True)
class MultimodalPrompt:
    """A prompt with its images."""

    ids: list[int]
    pictures: list[tuple[int, Picture]]  # each with the number of ids after it, which truncation doesn't change
    bos_id: int | None

    def locate_tiles(self, kept: list[int]) -> tuple[list[int], Placements]:
        """The prompt and its tiles, given what truncation has left of `ids`. An image stays whole or goes whole."""
        head = kept[:1] if len(kept) < len(self.ids) and self.ids[0] == self.bos_id else []
        tail, whole = len(kept) - len(head), []
        for after, picture in self.pictures:
            if after + len(picture.ids) <= tail:
                whole.append((after, picture))
            else:
                tail = min(tail, after)
        if not whole:
            raise InvalidRequest("truncation would leave none of the images; shorten the text after the last", "images")
        prompt = head + self.ids[-tail:]
        return prompt, tuple(
            (len(prompt) - after - len(picture.ids) + start, tile)
            for after, picture in whole
            for start, tile in picture.tiles
        )


def _load(folder: Path) -> tuple[Any, Any]:
    """The image processor, and the chat template if the processor has one of its own."""
    from transformers import AutoImageProcessor, ProcessorMixin

    try:
        processor = AutoImageProcessor.from_pretrained(
            folder, backend="pil", local_files_only=True, trust_remote_code=False
        )
        settings, _ = ProcessorMixin.get_processor_dict(folder, local_files_only=True)
    except Exception as error:  # transformers has no one error for this
        raise StartupError(f"can't load the image processor in {folder}: {one_line(str(error))}") from None
    if _kind(processor) not in _SPLITTING + _WHOLE + _ANY_SIZE:
        known = ", ".join(_SPLITTING + _WHOLE + _ANY_SIZE)
        raise StartupError(f"{folder} has the image processor {_kind(processor)}; tprank supports those of {known}")
    return processor, settings.get("chat_template")


def _kind(processor: Any) -> str:
    return type(processor).__name__.partition("ImageProcessor")[0]


def _levels(processor: Any) -> Floats:
    """[3, 256]: what the processor's rescaling and normalisation make of each byte of each channel."""
    levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    if processor.do_rescale:
        levels = processor.rescale(levels, processor.rescale_factor)
    if processor.do_normalize:
        levels = processor.normalize(levels, processor.image_mean, processor.image_std)
    return np.array(levels[:, 0], np.float32)
