"""Stock models in the runtimes that a user would otherwise take, set up as their makers advise."""

import functools
import os

import numpy as np
from PIL import Image

from benchmarks.measure import in_turns

# These keep ONNX Runtime, OpenVINO and NNCF from reporting their use over the network.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

MODELS = {
    "MobileNetV3": "timm/mobilenetv3_large_100.ra_in1k",
    "ResNet-50": "timm/resnet50.a1_in1k",
    "ViT-S": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "ViT-B": "google/vit-base-patch16-224",
}
SIDE, NNCF_PHOTOS = 224, 100


class Stock:
    """One ImageNet model, converted once for each runtime."""

    def __init__(self, name, work):
        self.name, self._work = name, work
        folder = work.made(f"peers/{name}", self._convert)
        self._recipe = dict(np.load(folder / "preprocessing.npz"))
        self._runtimes = {
            "ONNX Runtime": functools.partial(_session, folder / "float.onnx"),
            "ONNX Runtime, int8": functools.partial(_session, folder / "int8.onnx"),
            "OpenVINO": functools.partial(_compiled, folder / "float.onnx"),
            "OpenVINO, int8": functools.partial(_compiled, folder / "int8.xml"),
        }

    def fastest(self, threads):
        """That runtime's name, and its function from an opened image to the logits."""
        runs = {name: load(threads) for name, load in self._runtimes.items()}
        laps = in_turns(runs, [self._prepared(Image.new("RGB", (SIDE, SIDE)))] * 8, turn=4)
        run = runs[name := min(runs, key=lambda name: min(laps[name].ms))]
        return name, lambda image: run(self._prepared(image))

    def _prepared(self, image):
        """The model's own preprocessing, in plain Pillow and NumPy."""
        resize, resample = int(self._recipe["resize"]), int(self._recipe["resample"])
        size = [resize * n // min(image.size) if resize else SIDE for n in image.size]
        left, top = (round((n - SIDE) / 2) for n in size)
        image = image.resize(size, resample).crop((left, top, left + SIDE, top + SIDE))
        planes = np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1))
        return (planes * self._recipe["gain"] + self._recipe["offset"])[None]

    def _convert(self, folder):
        import nncf
        import openvino
        import torch
        from onnxruntime.quantization import QuantType, quantize_dynamic

        folder.mkdir()
        model, self._recipe = _pretrained(MODELS[self.name])
        np.savez(folder / "preprocessing.npz", **self._recipe)
        blank, path = (torch.zeros(1, 3, SIDE, SIDE),), folder / "float.onnx"
        torch.onnx.export(model.eval(), blank, path, input_names=["x"], dynamo=False)

        # Without int8 dot products, weights of the full range would saturate.
        options = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
        quantize_dynamic(path, folder / "int8.onnx", ["MatMul", "Gemm"], **options)

        photos = self._work.photos("imagenet-val/calibration")[:NNCF_PHOTOS]
        quantized = nncf.quantize(
            openvino.convert_model(path),
            nncf.Dataset([self._prepared(opened(photo)) for photo in photos]),
            subset_size=len(photos),
            model_type=nncf.ModelType.TRANSFORMER if "ViT" in self.name else None,
        )
        openvino.save_model(quantized, folder / "int8.xml")


def opened(path):
    with Image.open(path) as image:
        return image.convert("RGB")


def _pretrained(source):
    """The PyTorch model, and its preprocessing. With a `resize` of 0, a picture is stretched."""
    if source.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf_hub:{source}", pretrained=True)
        told = model.pretrained_cfg
        resize, mean, std = int(SIDE / told["crop_pct"]), told["mean"], told["std"]
        resample = Image.Resampling[told["interpolation"].upper()]
    else:
        from transformers import ViTForImageClassification

        model = ViTForImageClassification.from_pretrained(source)
        resize, resample, mean, std = 0, Image.Resampling.BILINEAR, [0.5] * 3, [0.5] * 3
    mean, std = (np.array(x, np.float32)[:, None, None] for x in (mean, std))
    gain, offset = 1 / 255 / std, -mean / std
    return model, {"resize": resize, "resample": resample, "gain": gain, "offset": offset}


def _session(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda image: session.run(None, {"x": image})[0][0]


def _compiled(path, threads):
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.compile_model(path, "CPU", settings).create_infer_request()
    return lambda image: request.infer([image], share_inputs=True)[0][0]
