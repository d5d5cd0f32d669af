"""Writes a fine-tuned bundle with lessons. Run it once for each new version of their files.

python -m tests.make_lessons_fixture tests/data/formats/lessons-1
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_janus as kj
from tests.teaching.support import BLACK, COLOURS, OWN, paint


def main(folder, scratch):
    keras.utils.set_random_seed(0)
    start = kj.ViT((16, 16, 3), 8, 1, 2, 12, 12, pooling="mean")
    model = kj.finetune(start, paint(scratch / "own", OWN, 12), minutes=1e-4)
    bundle = kj.Bundle(kj.export_bundle(model, folder / "bundle", quantize=None))
    bundle.teach(paint(scratch / "new", ["white"]))
    (folder / "bundle" / ".keras-janus.lock").unlink(missing_ok=True)
    picture = np.full_like(BLACK, COLOURS["white"])
    result = kj.Client(bundle).classify(picture)
    np.savez(folder / "expected.npz", picture=picture, logits=result.logits, model=result.model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
