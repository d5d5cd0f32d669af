import json
from pathlib import Path

import numpy as np

import keras_janus as kj
from keras_janus.cloud.server import ServerProcess
from tests.video.films import write


def test_clips_go_through_the_bundle_and_the_server(cli, tmp_path):
    model = kj.ViT.from_preset(Path(__file__).parents[1] / "data" / "checkpoints" / "videomae")
    bundle, film = kj.export_bundle(model, tmp_path / "bundle", quantize=None), tmp_path / "a.mp4"
    write(film, 90)
    expected = np.asarray(model(model.preprocess(film)))[0]
    with ServerProcess(bundle, "--engine", "litert") as server:
        for point, codec, tolerance in [(1, "float32", 1e-4), (0, "lzw", 1e-4), (0, None, 0.05)]:
            with kj.Client(bundle, server.url, point=point, codec=codec) as client:
                result = client.classify(film)
            assert result.answered_by == "cloud"
            np.testing.assert_allclose(result.logits, expected, atol=tolerance)
        done = cli("classify", bundle, film, "--server", server.url, "--point", 1, "--json")
    assert json.loads(done.stdout)["answered_by"] == "cloud"


def test_an_image_model_streams_a_video(cli, tiny_bundle, tmp_path):
    write(tmp_path / "a.mp4", 60)
    done = cli("classify", tiny_bundle, tmp_path / "a.mp4", "--fps", 2, "--json")
    times = [json.loads(line)["time_s"] for line in done.stdout.splitlines()]
    np.testing.assert_allclose(times, [0, 0.5, 1, 1.5], atol=0.04)
