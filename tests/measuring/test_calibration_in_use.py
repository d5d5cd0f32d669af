import shutil
import socket
import time

import keras_janus as kj
from keras_janus.cloud.server import ServerProcess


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
