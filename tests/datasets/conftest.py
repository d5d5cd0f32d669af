import zlib

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def lay_out(tmp_path):
    """Writes a picture of its own at each of the paths, and each of `texts`."""

    def write(paths, texts=None):
        for name in paths.split() if isinstance(paths, str) else paths:
            random = np.random.default_rng(zlib.crc32(name.encode()))
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            coarse = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
            coarse.resize((48, 48), Image.Resampling.BICUBIC).save(tmp_path / name)
        for name, text in (texts or {}).items():
            (tmp_path / name).write_text(text, "utf-8")
        return tmp_path

    return write
