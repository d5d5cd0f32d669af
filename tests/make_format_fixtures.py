"""Writes a small file of each stored format. Run it once for each new format version.

python -m tests.make_format_fixtures tests/data/formats/v2
"""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_janus as kj
from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.geometry import Activations
from keras_janus.core.plan import Cut
from keras_janus.datasets.samples import Sample
from keras_janus.evaluation.calibrate import calibrate
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.runtime import profiles
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.registry import open_engine


def main(folder):
    folder.mkdir(parents=True)
    keras.utils.set_random_seed(0)
    schedule = kj.Schedule([3, 2], [1, 0], "weighted")
    newer = {"rotary_base": 100.0, "gated_mlp": True, "num_registers": 1}
    model = kj.ViT((16, 16, 3), 4, 2, 2, 8, 8, labels=["a", "b", "c"], schedule=schedule, **newer)
    pictures = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    images = model.preprocess(pictures[0])
    expected = {"picture": pictures[0], "logits": np.asarray(model(images))[0]}
    for half in kj.split(model, 1):
        half.save(folder / f"{half.name}.keras")
    bundle = BundleFolder.open(
        kj.export_bundle(model, folder / "bundle", quantize=None, runtime="onnx")
    )
    bundle = calibrate(
        bundle, [Sample("", DecodedImage(picture, bundle.manifest)) for picture in pictures]
    )
    engine, packets = open_engine(bundle), Packets(bundle.manifest)
    profiles.make_profile(folder / "profile.json", engine, bundle.manifest)
    for point, codec in [(0, c) for c in IMAGE_CODECS] + [(1, c) for c in TOKEN_CODECS]:
        cut = engine.run(Activations(0, images[0]), schedule, point)
        packet = packets.write(Cut(point, schedule, codec), pictures[0], cut)
        expected[f"packet {point} {codec}"] = np.frombuffer(packet, np.uint8)
        expected[f"values {point} {codec}"] = packets.read(packet)[1].values
    expected["positions"] = cut.positions
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
