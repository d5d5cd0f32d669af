"""Pixels in one of Pillow's formats. A clip's frames stand one above the other."""

import io
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from keras_janus.core.errors import WireError
from keras_janus.media.image_files import open_image


@dataclass(frozen=True)
class Picture:
    """`options` are those of `Image.save`."""

    format: str
    options: dict[str, Any] = field(default_factory=dict)

    def encode(self, pixels: np.ndarray) -> bytes:
        sheet, buffer = pixels.reshape(-1, *pixels.shape[-2:]), io.BytesIO()
        image = Image.fromarray(sheet[..., 0] if sheet.shape[-1] == 1 else sheet)
        image.save(buffer, self.format, **self.options)
        return buffer.getvalue()

    def decode(self, payload: bytes, shape: tuple[int, ...]) -> np.ndarray:
        size = shape[-2], math.prod(shape[:-2])
        try:
            with open_image(io.BytesIO(payload)) as sheet:
                if sheet.format != self.format:
                    raise ValueError(f"it is a {sheet.format} file")
                if sheet.size != size:
                    raise ValueError(f"it must be {size[0]} x {size[1]}. Received: {sheet.size}")
                return np.asarray(sheet.convert("RGB" if shape[-1] == 3 else "L")).reshape(shape)
        except Exception as error:  # Pillow's decoders fail in many ways.
            raise WireError(f"The packet's {self.format} is unusable: {error}") from error
