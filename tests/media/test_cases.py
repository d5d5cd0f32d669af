import numpy as np
import pytest
from PIL import Image

from keras_janus.media.images import load_image
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.media.video import is_video, read_clips, read_frames
from tests.datasets.cases import CASES, each_case


@each_case("image")
def test_images(case):
    path = CASES / case["file"]
    image = load_image(np.load(path) if path.suffix == ".npy" else path)
    clean = np.asarray(Image.open(CASES / case["same_as"]).convert("RGB"), int)
    assert np.abs(np.asarray(image) - clean).max() <= case["tolerance"]


@each_case("video")
def test_videos(case, caplog):
    pytest.importorskip("av")
    path = CASES / case["file"]
    times = [seconds for seconds, _ in read_frames(path, case.get("fps"))]
    assert is_video(path)
    assert len(times) >= case["min_frames"]
    assert (np.diff(times) > 0).all()
    assert "damaged" not in path.name or caplog.text.count("Damaged frames are skipped") == 1
    assert len(list(read_clips(path, Preprocessing((8, 8)), 4, 3))) == 3
