import shutil
import socket
import time

import keras_janus as kj
from keras_janus.cloud.process import ServerProcess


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
    next(folder.glob("measurements-*")).unlink()
    with client, ServerProcess(calibrated.folder, "--engine", "litert", port=port):
        for _ in range(1000):
            if (result := client.classify(photo)).answered_by == "cloud":
                break
            time.sleep(0.02)
        assert result.answered_by == "cloud"
