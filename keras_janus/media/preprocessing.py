"""From an image to the numbers a model was trained on, and the region of it to look at."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from keras_janus.core.checks import frozen, is_number
from keras_janus.media.images import MAX_PIXELS, ImageSource, load_image

Decoded = Image.Image | np.ndarray  # What `load_image` gave, or an RGB array.
# A part of a picture: left, top, right and bottom, as shares of its width and height.
Region = tuple[float, float, float, float]
WHOLE: Region = (0.0, 0.0, 1.0, 1.0)
# By name. The region None is the whole picture, as a network's own preprocessing takes it.
Regions = Mapping[str | None, Region | None]

# Past this ratio of resized to cropped area, resizing only the crop saves real memory.
_THIN_IMAGE_RATIO = 16
_LARGE_PIXELS = 640 * 480  # From here, resizing takes about as long as a small network.
_LONGEST_BLOCK = 16  # Pixels a side. Longer blocks would save next to nothing.
# Without a filter, a rounding would pick another pixel.
_UNFILTERED = ("nearest", "box")


@dataclass(frozen=True)
class Preprocessing:
    """Resize, centre crop, then `(pixel * scale - mean) / std`.

    Args:
        size: The model's input, as (height, width).
        resize: (height, width) before the crop, or the length of the shorter side for a resize
            that keeps the aspect ratio. If `size` is not square, that resize covers a box of the
            same proportions. None resizes straight to `size`.
        interpolation: The name of a Pillow resampling filter.
        round_crop: Whether an odd margin is halved to the nearest even pixel, as in torchvision,
            and not downwards, as in transformers.
    """

    size: tuple[int, int]
    resize: tuple[int, int] | int | None = None
    interpolation: str = "bilinear"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    round_crop: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, frozen(value))
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise ValueError(
                f"`interpolation` must be one of {[f.name.lower() for f in Image.Resampling]}. "
                f"Received: interpolation={self.interpolation!r}"
            )
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean) or not all(self.std):
            raise ValueError(
                "`mean` and `std` must hold one value a channel (1 or 3), with no zero in `std`. "
                f"Received: mean={self.mean}, std={self.std}"
            )

    def get_config(self) -> dict[str, Any]:
        """JSON data from which `Preprocessing(**config)` rebuilds this."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}

    def for_size(self, size: tuple[int, int]) -> "Preprocessing":
        """The same preprocessing for another input size, cropping the same share of the image."""
        rows, columns = size[0] / self.size[0], size[1] / self.size[1]
        resize = self.resize
        if isinstance(resize, int):
            resize = round(resize * min(size) / min(self.size))
        elif resize is not None:
            resize = (round(resize[0] * rows), round(resize[1] * columns))
        return replace(self, size=size, resize=resize)

    @property
    def min_side(self) -> int:
        """The smallest size at which a large JPEG may be decoded."""
        return 2 * max(*self.size, int(np.max(self.resize or 0)))

    def pixels(self, source: ImageSource, max_pixels: int = MAX_PIXELS) -> np.ndarray:
        """Loads, resizes and crops one image to uint8 of shape (height, width, channels)."""
        fitting = (*self.size, len(self.mean)), np.uint8, None
        if isinstance(source, np.ndarray) and (source.shape, source.dtype, self.resize) == fitting:
            return source.copy()  # A camera's library may fill its buffer again.
        return self.fit(load_image(source, min_side=self.min_side, max_pixels=max_pixels))

    def fit(self, image: Decoded, *, stretch: bool = False, exact: bool = True) -> np.ndarray:
        """As `pixels`, for a picture that is decoded. `stretch` crops nothing.

        Unless `exact`, only the crop is resized, which may round a rare value the other way. In a
        large picture, blocks of pixels are then averaged first, which is several times faster.
        """
        exact = exact or self.interpolation.lower() in _UNFILTERED
        resized = self.size[::-1] if stretch else self._resized(*size_of(image))
        return np.asarray(self._fit(image, resized, exact)).reshape(*self.size, -1)

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Turns uint8 pixels, with any leading axes, into the model's float32 input."""
        gain, offset = _row_gain_and_offset(self, pixels.shape[-2])
        rows = pixels.reshape(-1, gain.size) * gain
        rows += offset
        return rows.reshape(pixels.shape)

    def normalize_at(self, pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        """As `normalize`, after resizing each of the model's frames to `size`."""
        if size != self.size:
            frames = pixels.reshape(-1, *pixels.shape[-3:])
            images = (Image.fromarray(x if x.shape[-1] == 3 else x[..., 0]) for x in frames)
            resized = np.array([image.resize((size[1], size[0]), self._filter) for image in images])
            pixels = resized.reshape(*pixels.shape[:-3], *size, pixels.shape[-1])
        return self.normalize(pixels)

    def batch(self, sources: ImageSource | Iterable[ImageSource]) -> np.ndarray:
        """The float32 batch for one image or several."""
        stacked = isinstance(sources, np.ndarray) and sources.ndim == 4
        single = isinstance(sources, str | bytes | bytearray | memoryview | np.ndarray)
        several = stacked or (isinstance(sources, Iterable) and not single)
        items: Any = sources if several else [sources]
        pixels = [self.pixels(item) for item in items]
        return self.normalize(np.array(pixels, np.uint8).reshape(-1, *self.size, len(self.mean)))

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _fit(self, source: Decoded, resized: tuple[int, int], exact: bool) -> Image.Image:
        (rows, columns), (width, height), size = self.size, resized, size_of(source)
        margins = (width - columns, height - rows)
        left, top = (round(m / 2) if self.round_crop else m // 2 for m in margins)
        thin = width * height > _THIN_IMAGE_RATIO * rows * columns
        if (thin or not exact) and min(left, top) >= 0 and resized != size:
            x, y = size[0] / width, size[1] / height
            box = (left * x, top * y, (left + columns) * x, (top + rows) * y)
            block = (min(max(int(x), 1), _LONGEST_BLOCK), min(max(int(y), 1), _LONGEST_BLOCK))
            if not exact and block != (1, 1) and is_large(source):
                source, box = _reduced(source, box, block)
            return self._coloured(source).resize((columns, rows), self._filter, box=box)
        whole = self._coloured(source).resize(resized, self._filter)
        return whole.crop((left, top, left + columns, top + rows))

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """A picture's width and height before the crop."""
        rows, columns = self.size
        if not isinstance(self.resize, int):
            return (self.resize or self.size)[::-1]
        new, old = (rows, height) if rows * width > columns * height else (columns, width)
        new, old = new * self.resize, old * min(self.size)
        return width * new // old, height * new // old

    def _coloured(self, source: Decoded) -> Image.Image:
        image = load_image(source) if isinstance(source, np.ndarray) else source
        return image.convert("L") if len(self.mean) == 1 else image


@functools.lru_cache(maxsize=32)
def _row_gain_and_offset(preprocessing: Preprocessing, width: int) -> tuple[np.ndarray, np.ndarray]:
    # NumPy broadcasts over whole rows far faster than over three channels.
    mean, std = np.tile(preprocessing.mean, width), np.tile(preprocessing.std, width)
    return (preprocessing.scale / std).astype(np.float32), (-mean / std).astype(np.float32)


def size_of(image: Decoded) -> tuple[int, int]:
    """Its width and height."""
    return (image.shape[1], image.shape[0]) if isinstance(image, np.ndarray) else image.size


def is_large(image: Decoded) -> bool:
    return math.prod(size_of(image)) >= _LARGE_PIXELS


def _reduced(source: Decoded, box: Region, block: tuple[int, int]) -> tuple[Decoded, Region]:
    """The means of the whole blocks of pixels that cover `box`, and that box among them.

    Where the picture ends within a block, that is left out: less than a pixel of the result.
    """
    (width, height), (x, y) = size_of(source), block
    left, top = int(box[0]), int(box[1])
    columns = min(math.ceil((box[2] - left) / x), (width - left) // x)
    rows = min(math.ceil((box[3] - top) / y), (height - top) // y)
    right, bottom = left + columns * x, top + rows * y
    start = (box[0] - left) / x, (box[1] - top) / y
    end = min((box[2] - left) / x, columns), min((box[3] - top) / y, rows)
    if isinstance(source, np.ndarray):
        return _block_means(source[top:bottom, left:right], x, y), (*start, *end)
    return source.reduce(block, (left, top, right, bottom)), (*start, *end)


def _block_means(pixels: np.ndarray, x: int, y: int) -> np.ndarray:
    """What `Image.reduce` gives, in less time than Pillow takes to convert the array.

    NumPy is slow along an axis of three values, so rows are added first, and then each channel.
    """
    if pixels.strides[-1] < 0:  # OpenCV's frames come as `frame[..., ::-1]`.
        return _block_means(pixels[..., ::-1], x, y)[..., ::-1]
    lines = pixels[::y].astype(np.uint16, order="C")
    for row in range(1, y):
        lines += pixels[row::y]
    blocks = lines.reshape(-1, x, 3)
    means = np.empty((len(blocks), 3), np.uint8)
    for channel in range(3):
        sums = np.full(len(blocks), x * y // 2, np.uint32)
        for column in range(x):
            sums += blocks[:, column, channel]
        # Pillow divides by multiplying, and a file and its array must give the same pixels.
        means[:, channel] = sums * (2**24 // (x * y)) >> 24
    return means.reshape(len(lines), -1, 3)


def check_region(region: Any) -> Region:
    sides = frozen(region)
    if isinstance(sides, tuple) and len(sides) == 4 and all(map(is_number, sides)):
        left, top, right, bottom = map(float, sides)
        if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
            return left, top, right, bottom
    raise ValueError(
        "A region is (left, top, right, bottom), as shares of the picture from 0 to 1, with left "
        f"under right and top under bottom. Received: region={region!r:.100}"
    )


def check_regions(regions: Any, region: Any = None) -> Regions:
    """What a stream looks at: the named `regions`, or else one view with no name."""
    if regions is None or (isinstance(regions, Mapping) and not regions):
        return {None: None if region is None else check_region(region)}
    if region is not None:
        raise ValueError("Give `region` or `regions`. Received both")
    if not isinstance(regions, Mapping) or not all(isinstance(x, str) and x for x in regions):
        raise ValueError(
            '`regions` maps names to regions, as in {"plate": (0, 0, 0.5, 1)}. '
            f"Received: regions={regions!r:.100}"
        )
    return {name: check_region(sides) for name, sides in regions.items()}


def pixel_box(region: Region, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The nearest whole pixels, and one at least."""
    (width, height), (left, top, right, bottom) = size, region
    x, y = min(round(left * width), width - 1), min(round(top * height), height - 1)
    return x, y, max(round(right * width), x + 1), max(round(bottom * height), y + 1)


def crop(image: Image.Image, region: Region) -> Image.Image:
    return image.crop(pixel_box(region, image.size))


def side_to_decode(region: Region, min_side: int) -> int:
    """The size at which a picture may be decoded so that `region` keeps `min_side` pixels."""
    left, top, right, bottom = region
    return math.ceil(min_side / max(min(right - left, bottom - top), 1e-6))
