"""Writes a bundle with an added network and cascades. Run it once for each new bundle version.

python -m tests.make_network_fixture tests/data/formats/networks-3
"""

import json
import sys
import tempfile
from pathlib import Path

import keras

import keras_janus as kj
from keras_janus.core.photo_record import PhotoRecord, photo_id
from tests.make_trained_fixtures import paint
from tests.workflow.support import RELEASED, colour_network


def main(folder, scratch):
    model, photos = keras.saving.load_model(RELEASED / "tuned.keras"), paint(scratch, seed=2)
    model.photo_record = PhotoRecord(frozenset([1, 2]), frozenset([photo_id(photos / "red/0.png")]))
    bundle = kj.Bundle(kj.export_bundle(model, folder / "bundle", quantize=None))
    bundle.add(colour_network(), labels=["red", "green", "blue"], preprocessing="unit")
    bundle.calibrate(photos, max_images=24, threads=1)
    (folder / "bundle" / ".keras-janus.lock").unlink(missing_ok=True)
    (row,) = bundle.evaluate(photos, mean_cost=0.2)
    kept = {key: row[key] for key in ("threshold", "second_cost", "second_share", "agreement")}
    (folder / "expected.json").write_text(json.dumps({"info": bundle.info(), "cascade": kept}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
