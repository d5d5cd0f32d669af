import shutil
import socket
import time
from dataclasses import replace

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.calibration import open_packets, read_accuracy, surviving_calibration
from keras_janus.bundle.folder import Bundle, commit
from keras_janus.core.plan import Plan
from keras_janus.core.schedule import capped, relative_cost
from keras_janus.datasets.image_lists import load_samples
from keras_janus.demo.stand_ins import ServerProcess
from keras_janus.measuring import search
from keras_janus.measuring.calibrate import calibrate
from keras_janus.measuring.measure import Bench, quality_of
from keras_janus.runtime.engine import EdgeEngine


@pytest.fixture(scope="module")
def samples(tiny_bundle, photos):
    return load_samples(photos, Bundle.open(tiny_bundle).manifest, 99)


@pytest.fixture(scope="module")
def calibrated(tiny_bundle, photos, tmp_path_factory, cli):
    folder = shutil.copytree(tiny_bundle, tmp_path_factory.mktemp("calibrated") / "bundle")
    cli(
        "calibrate", folder, "--images", photos, "--threads", 1, "--device-out", folder.parent / "d"
    )
    return Bundle.open(folder)


def test_quality_by_hand():
    quality = quality_of(np.log([[0.25, 0.75], [0.9, 0.1]]), np.log([[0.6, 0.4], [0.9, 0.1]]))
    assert quality.agreement == 0.5
    assert quality.loss == pytest.approx((0.6 * np.log(0.6 / 0.25) + 0.4 * np.log(0.4 / 0.75)) / 2)


def test_the_ladder_descends_and_reaches_the_device(calibrated):
    geometry, accuracy = calibrated.manifest.geometry, read_accuracy(calibrated)
    costs = [relative_cost(rung.schedule, geometry) for rung in accuracy.ladder]
    assert costs == sorted(set(costs), reverse=True)
    assert costs[0] == 1
    assert costs[-1] <= 0.4
    assert all(capped(rung.schedule, geometry) == rung.schedule for rung in accuracy.ladder)
    assert accuracy.ladder[1].quality.loss < accuracy.ladder[-1].quality.loss
    assert read_accuracy(Bundle.open(calibrated.folder.parent / "d")) == accuracy


def test_fitted_rates_trade_bytes_for_error(calibrated, samples):
    manifest = calibrated.manifest
    bench = Bench(manifest, EdgeEngine(calibrated.file("edge"), manifest.geometry))
    plans = [Plan(2, manifest.schedule, f"pca-{rate}") for rate in ("fine", "medium", "coarse")]
    logits, sizes = bench.through_codecs(samples, open_packets(calibrated), plans)
    errors = np.abs(logits - bench.logits(samples, manifest.schedule)).mean(axis=(1, 2))
    assert sizes[0] > sizes[1] > sizes[2]
    assert errors[0] < errors[1] < errors[2] < 0.1


def test_a_stopped_run_resumes_to_the_same_ladder(
    tiny_bundle, calibrated, samples, photo, tmp_path, monkeypatch
):
    bundle = Bundle.open(shutil.copytree(tiny_bundle, tmp_path / "bundle"))
    steps, real_step = [], search._step

    def step(*arguments):
        steps.append(arguments[3])
        if len(steps) == 4:
            raise KeyboardInterrupt
        return real_step(*arguments)

    monkeypatch.setattr(search, "_step", step)
    with pytest.raises(KeyboardInterrupt):
        calibrate(bundle, samples, threads=1)
    assert kj.Client(bundle.folder).classify(photo).answered_by == "edge"
    assert calibrate(bundle, samples, threads=1).accuracy == read_accuracy(calibrated)
    assert steps[4] == steps[3]


def test_other_tables_give_a_warning_and_the_plain_codec(tiny_bundle, calibrated, photo, caplog):
    with (
        ServerProcess(tiny_bundle, "--engine", "litert") as server,
        kj.Client(calibrated.folder, server.url, point=2) as client,
    ):
        result = client.classify(photo)
    assert (result.answered_by, result.plan.codec) == ("cloud", "quant")
    assert "different codec tables" in caplog.text


def test_a_running_client_outlives_its_calibration_files(calibrated, photo, tmp_path):
    folder = shutil.copytree(calibrated.folder, tmp_path / "bundle")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        client = kj.Client(folder, f"http://127.0.0.1:{port}", point=2)
    next(folder.glob("calibration-*")).unlink()
    with client, ServerProcess(calibrated.folder, "--engine", "litert", port=port):
        for _ in range(200):
            client.classify(photo)
            if client._uplink._known:
                break
            time.sleep(0.02)
        assert client._uplink._known.tables_hash == calibrated.manifest.files["codec"].sha256


def test_exporting_again_keeps_only_a_calibration_that_still_holds(calibrated, tmp_path, caplog):
    folder = shutil.copytree(calibrated.folder, tmp_path / "bundle")
    other = replace(calibrated.manifest, quantize="int8")
    assert surviving_calibration(folder, calibrated.manifest).keys() == {"calibration", "codec"}
    assert not caplog.text
    assert surviving_calibration(folder, other) == {}
    assert "calibrate again" in caplog.text


def test_a_pruned_model_is_its_own_reference(tiny_bundle, samples, tmp_path):
    folder = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    own, manifest = kj.Schedule([9, 9, 0, 0]), Bundle.open(folder).manifest
    ladder = calibrate(commit(folder, replace(manifest, schedule=own)), samples).accuracy.ladder
    costs = [relative_cost(rung.schedule, manifest.geometry) for rung in ladder]
    assert (ladder[0].schedule, ladder[0].quality.loss) == (own, 0)
    assert costs == sorted(set(costs), reverse=True)


def test_one_block_calibrates_and_survives_another_export(photos, tmp_path):
    model = kj.ViT((16, 16, 3), 4, 1, 2, 8, num_classes=3)
    bundle = Bundle.open(kj.export_bundle(model, tmp_path, quantize=None))
    accuracy = calibrate(bundle, load_samples(photos, bundle.manifest, 4)).accuracy
    again = Bundle.open(kj.export_bundle(model, tmp_path, quantize=None))
    assert again.has("calibration")
    assert read_accuracy(again) == accuracy
