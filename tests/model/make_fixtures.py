"""Wrote the ViTs of format 2, which between them use all that it added. Never run it again.

python -m tests.model.make_fixtures
"""

from pathlib import Path

import keras
import numpy as np

import keras_janus as kj
from tests.checkpoints.inputs import noise
from tests.ecosystem.support import shaken

V2 = Path(__file__).parent / "fixtures" / "v2"
V2_MODELS = {
    "rotary": {
        "num_registers": 2,
        "rotary_base": 100.0,
        "gated_mlp": True,
        "activation": "silu",
        "mlp_dim": [6, 4],
        "pooling": "token_and_mean",
        "layer_scale": True,
    },
    "pooled": {
        "resize_to": (21, 16),
        "crop_to_patches": True,
        "class_token": False,
        "embedding_norm": True,
        "head_dim": 6,
        "mlp_output_activation": True,
        "pooling": "attention",
        "pooling_mlp_dim": 4,
        "pre_logits_dim": [6, 5],
        "pre_logits_activation": "gelu",
        "normalize_features": True,
    },
}

if __name__ == "__main__":
    V2.mkdir(parents=True)
    keras.utils.set_random_seed(0)
    expected = {}
    for name, arguments in V2_MODELS.items():
        arguments = {"mlp_dim": 4, "labels": list("abc"), "output_kind": "sigmoid", **arguments}
        model = shaken(kj.ViT((16, 20, 3), 4, 2, 2, 8, **arguments))
        model.save(V2 / f"{name}.keras")
        expected[name] = np.asarray(model(noise(model.image_shape)))
    np.savez(V2 / "expected.npz", **expected)
