import hashlib

import numpy as np
import pytest
from PIL import Image

from keras_janus.core.photo_record import PhotoRecord, photo_id


@pytest.mark.parametrize("side", [16, 400])
def test_a_jpeg_keeps_its_id_with_other_metadata_but_not_with_other_pixels(side, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.jpg")
    Image.fromarray(pixels).save(tmp_path / "b.jpg", comment=b"\xff\xda Tagged")
    pixels[side // 2, side // 2] ^= 128
    Image.fromarray(pixels).save(tmp_path / "c.jpg")
    first, tagged, edited = (photo_id(tmp_path / f"{name}.jpg") for name in "abc")
    assert first == tagged != edited


def test_the_stored_rule(tmp_path):
    scan = bytes(range(256)) * 200
    jpeg = b"\xff\xd8" + b"\xff\xfe\0\4hi" + b"\xff\xda\0\2" + scan
    for data, hashed in ((scan, scan), (jpeg, b"51200 " + scan[:16384] + scan[-16384:])):
        (tmp_path / "photo").write_bytes(data)
        assert photo_id(tmp_path / "photo") == int(hashlib.sha256(hashed).hexdigest()[:12], 16)


def test_a_photo_once_trained_on_is_never_held_out():
    first, second = PhotoRecord({1, 2}, {3, 4}), PhotoRecord({3}, {1, 5})
    assert second.after(first) == PhotoRecord({1, 2, 3}, {4, 5})
