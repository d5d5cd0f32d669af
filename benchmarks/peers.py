"""Stock models in the runtimes that a user would otherwise take, set up as their makers advise."""

import copy
import functools
import hashlib
import os
from importlib.metadata import version
from pathlib import Path

import numpy as np
from PIL import Image

# These keep ONNX Runtime, OpenVINO and NNCF from reporting their use over the network.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

MODELS = {
    "MobileNetV3": "timm/mobilenetv3_large_100.ra_in1k",
    "ResNet-50": "timm/resnet50.a1_in1k",
    "ViT-Ti": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "ViT-S": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "ViT-B": "google/vit-base-patch16-224",
}
SIDE = 224
FLOAT = "ONNX Runtime float32"
INT8 = ("ONNX Runtime int8", "OpenVINO with NNCF int8")
DEFAULT = "OpenVINO, default precision"  # bfloat16 where the processor has it.
PACKAGES = ("torch", "transformers", "timm", "onnx", "onnxruntime", "openvino", "nncf")


class Peers:
    """Makes functions from one normalised, channels-first image to its logits and features.

    `photos` are the files on which NNCF calibrates. Converted files are kept under a key of the
    model, the packages' versions and those photos.
    """

    def __init__(self, name, threads, photos):
        self.name, self._threads, self._photos = name, threads, photos
        key = hashlib.sha256(repr([MODELS[name], *map(version, PACKAGES)]).encode())
        key.update(b"".join(photo.read_bytes() for photo in photos))
        self.folder = Path("build", f"peers-{key.hexdigest()[:12]}")
        self.folder.mkdir(parents=True, exist_ok=True)
        kept = np.load(self._kept("recipe.npz", self._write_recipe))
        self._resize, self._filter = int(kept["resize"]), int(kept["filter"])
        self._gain, self._offset = kept["gain"], kept["offset"]

    def all(self):
        """By name, what makes each peer for a given side."""
        return {
            FLOAT: lambda side=SIDE: self._session(self._onnx(side)),
            DEFAULT: lambda side=SIDE: self._compiled(self._onnx(side)),
            INT8[0]: self._onnx_int8,
            INT8[1]: self._openvino_int8,
        }

    def prepare(self, image, side=SIDE):
        """The model's own recipe in plain Pillow and NumPy, from a file or an opened image."""
        image = image if isinstance(image, Image.Image) else opened(image)
        if self._resize:
            size = [int(self._resize * side // SIDE * n / min(image.size)) for n in image.size]
            left, top = (round((n - side) / 2) for n in size)
            image = image.resize(size, self._filter).crop((left, top, left + side, top + side))
        else:
            image = image.resize((side, side), self._filter)
        planes = np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1))
        return (planes * self._gain + self._offset)[None]

    @functools.cached_property
    def _model(self):
        if self.name == "ViT-B":
            from transformers import ViTForImageClassification

            return ViTForImageClassification.from_pretrained(MODELS[self.name]).eval()
        import timm

        return timm.create_model(f"hf_hub:{MODELS[self.name]}", pretrained=True).eval()

    def _write_recipe(self, path):
        resize, resample, mean, std = 0, Image.Resampling.BILINEAR, [0.5] * 3, [0.5] * 3
        if told := getattr(self._model, "pretrained_cfg", None):
            resize, mean, std = int(SIDE / told["crop_pct"]), told["mean"], told["std"]
            resample = Image.Resampling[told["interpolation"].upper()]
        mean, std = (np.array(x, np.float32)[:, None, None] for x in (mean, std))
        np.savez(path, resize=resize, filter=resample, gain=1 / 255 / std, offset=-mean / std)

    def _onnx_int8(self, side=SIDE):
        from onnxruntime.quantization import QuantType, quantize_dynamic

        def write(path):
            kinds = ["MatMul", "Gemm"]
            quantize_dynamic(
                self._onnx(side), path, kinds, per_channel=True, weight_type=QuantType.QInt8
            )

        return self._session(self._kept(f"{side}-int8.onnx", write))

    def _openvino_int8(self, side=SIDE):
        def write(path):
            import nncf
            import openvino

            quantized = nncf.quantize(
                openvino.convert_model(self._onnx(side)),
                nncf.Dataset([self.prepare(photo, side) for photo in self._photos]),
                subset_size=len(self._photos),
                model_type=nncf.ModelType.TRANSFORMER if "ViT" in self.name else None,
            )
            openvino.save_model(quantized, path)
            path.with_suffix(".bin").replace(self.folder / f"{side}-int8.bin")

        return self._compiled(self._kept(f"{side}-int8.xml", write))

    def _onnx(self, side):
        def write(path):
            import torch

            model = copy.deepcopy(self._model)
            if side != SIDE:
                embeddings, count = model.vit.embeddings, (side // 16) ** 2 + 1
                table = embeddings.interpolate_pos_encoding(torch.zeros(1, count, 768), side, side)
                embeddings.position_embeddings = torch.nn.Parameter(table.detach())
                embeddings.image_size = embeddings.patch_embeddings.image_size = (side, side)

            class Both(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.model = model

                def forward(self, x):
                    if hasattr(model, "vit"):
                        features = model.vit(x).last_hidden_state[:, 0]
                        return model.classifier(features), features
                    features = model.forward_head(model.forward_features(x), pre_logits=True)
                    return model.get_classifier()(features), features

            blank = (torch.zeros(1, 3, side, side),)
            torch.onnx.export(Both().eval(), blank, path, input_names=["x"], dynamo=False)

        return self._kept(f"{side}.onnx", write)

    def _kept(self, name, write):
        path = self.folder / name
        if not path.exists():
            write(scratch := path.with_stem("partial-" + path.stem))
            scratch.replace(path)
        return path

    def _session(self, path):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        session = onnxruntime.InferenceSession(path, options)
        return lambda image: [output[0] for output in session.run(None, {"x": image})]

    def _compiled(self, path):
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self._threads}
        request = openvino.compile_model(path, "CPU", settings).create_infer_request()
        return lambda image: [x[0] for x in request.infer([image], share_inputs=True).to_tuple()]


def opened(path):
    with Image.open(path) as image:
        return image.convert("RGB")
