import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_janus as kj

RELOAD = """
import sys, numpy as np
{imports}
model = keras.saving.load_model(sys.argv[1])
np.save(sys.argv[3], model(model.preprocess([sys.argv[2]])))
print(model.labels[3], model.schedule.merge)
"""


@pytest.mark.parametrize(
    "imports", ["import keras_janus; import keras", "import keras; import keras_janus"]
)
def test_reloads_in_a_fresh_process(tiny_model, photo, tmp_path, imports):
    pruned = kj.prune(tiny_model, alpha=1.0)
    pruned.save(tmp_path / "m.keras")
    arguments = [tmp_path / "m.keras", photo, tmp_path / "out.npy"]
    command = [sys.executable, "-c", RELOAD.format(imports=imports), *arguments]
    assert subprocess.check_output(command, text=True).strip() == "class_3 (8, 4, 2, 1)"
    expected = keras.ops.convert_to_numpy(pruned(pruned.preprocess(photo)))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)


def test_a_newer_format_is_refused(tiny_model):
    with pytest.raises(ValueError, match="format 99"):
        kj.ViT.from_config({**tiny_model.get_config(), "format_version": 99})
