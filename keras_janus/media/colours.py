"""Any of Pillow's modes as 8-bit RGB, on white."""

import io
import logging

import numpy as np
from PIL import ExifTags, Image

logger = logging.getLogger("keras_janus")

BACKGROUND = (255, 255, 255)


def to_rgb(image: Image.Image, name: str) -> Image.Image:
    image.load()
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image, name)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    if image.has_transparency_data and not _is_padding(image):
        colours = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, BACKGROUND)
        image.paste(colours, mask=colours)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_padding(image: Image.Image) -> bool:
    """Whether the fourth byte is only the zero with which screens and cameras pad a pixel."""
    if image.mode != "RGBA" or image.getbbox():
        return False
    return image.format == "BMP" or (image.format is None and bool(image.getbbox(alpha_only=False)))


def _to_eight_bits(image: Image.Image, name: str) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns a 16-bit photo white.
    values = np.nan_to_num(np.array(image, np.float32), copy=False)
    if image.mode.startswith("I;16"):
        white = _sixteen_bit_white(image, int(values.max()), name)
    else:  # These modes do not record their range.
        white = next((top for top in (1, 255) if values.max() <= top), 65535)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    values *= 255 / white
    return Image.fromarray(np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8))


def _sixteen_bit_white(image: Image.Image, brightest: int, name: str) -> int:
    """Cameras store 10, 12 or 14 bits in 16, and do not always say so."""
    tags = getattr(image, "tag_v2", {})
    bits = int(np.max(tags.get(ExifTags.Base.BitsPerSample, 16)))
    stated = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0)))
    # Some writers give the brightest pixel as the maximum, so only a whole number of bits counts.
    if stated >= max(brightest, 255) and stated & (stated + 1) == 0:
        return stated
    if bits < 16:
        return (1 << bits) - 1
    if brightest in (255, 1023, 4095, 16383):
        logger.warning("%s has 16 bits but stops at %d, which is read as white", name, brightest)
        return brightest
    if 0 < brightest < 4095:
        logger.warning(
            "%s has 16 bits but stops at %d, and so is nearly black. "
            "If its camera has fewer bits, scale it first",
            name,
            brightest,
        )
    return 65535


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    try:
        inks = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image  # A broken profile leaves the plain conversion.
