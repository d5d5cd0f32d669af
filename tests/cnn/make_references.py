"""Writes `fixtures/`: narrow MobileNetV3s with random weights, and what timm computes.

    python -m tests.cnn.make_references  # needs torch and timm

Nothing here uses keras_janus, and the tests that read the results need no PyTorch.
"""

from pathlib import Path

import numpy as np
import timm
import torch
from timm.models._hub import save_for_hf
from timm.models.mobilenetv3 import _gen_mobilenet_v3

from tests.checkpoints.inputs import noise, real_photo

FIXTURES = Path(__file__).parent / "fixtures"
TF = {"bn_eps": 1e-3, "pad_type": "same"}
VARIANTS = {
    "mobilenetv3_large_100": {},
    "tf_mobilenetv3_small_100": TF,
    "tf_mobilenetv3_small_minimal_100": TF,
}
SIZE = (64, 70)  # Both even and odd sides meet a stride.


def narrow(name):
    model = _gen_mobilenet_v3(name, 0.05, num_classes=7, **VARIANTS[name])
    model.conv_head = torch.nn.Conv2d(model.conv_head.in_channels, 16, 1)
    model.classifier = torch.nn.Linear(16, 7)
    model.pretrained_cfg["input_size"] = (3, *SIZE)
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    for _ in range(40):  # Fitted statistics keep the signal alive through every block.
        model(torch.randn(8, 3, *SIZE) * torch.rand(8, 3, 1, 1) + torch.randn(8, 3, 1, 1))
    save_for_hf(model.half(), FIXTURES / name, safe_serialization=True)
    return model.float().eval()(torch.from_numpy(noise((*SIZE, 3))).movedim(-1, 1))


def real(name):
    model = timm.create_model(f"hf-hub:timm/{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(transform(real_photo())[None])


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        results = {name: narrow(name).numpy() for name in VARIANTS}
        results["real"] = real("mobilenetv3_large_100.ra_in1k").numpy()
    np.savez_compressed(FIXTURES / "references.npz", **results)
