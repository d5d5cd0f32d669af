"""ViT-B in the runtimes that a user would otherwise take, each set up as its makers advise."""

import hashlib
import os
from importlib.metadata import version
from pathlib import Path

import numpy as np

# These keep ONNX Runtime, OpenVINO and NNCF from reporting their use over the network.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

MODEL = "google/vit-base-patch16-224"
FLOAT = "transformers, PyTorch"
INT8 = ("ONNX Runtime int8", "OpenVINO with NNCF int8")
PACKAGES = ("torch", "transformers", "onnx", "onnxruntime", "openvino", "nncf")


class Peers:
    """Makes functions from one normalised, channels-last image of side `side` to its logits.

    `images(side)` gives the photos on which NNCF calibrates. Converted files are kept under a key
    of the model, the packages' versions and those photos.
    """

    def __init__(self, threads, images):
        import torch
        from transformers import ViTForImageClassification

        torch.set_num_threads(threads)
        self._threads, self._images = threads, images
        self._model = ViTForImageClassification.from_pretrained(MODEL).eval()
        key = hashlib.sha256(repr([MODEL, *map(version, PACKAGES)]).encode())
        key.update(np.stack(images(224)).tobytes())
        self.folder = Path("build", f"peers-{key.hexdigest()[:12]}")
        self.folder.mkdir(parents=True, exist_ok=True)

    def all(self):
        """By name, what makes each peer for a given side."""
        return {
            FLOAT: self.pytorch,
            INT8[0]: self.onnx_int8,
            INT8[1]: self.openvino_int8,
        }

    def pytorch(self, side):
        import torch

        @torch.inference_mode()
        def run(image):
            pixels = torch.from_numpy(_planar(image))
            return self._model(pixels, interpolate_pos_encoding=side != 224).logits[0].numpy()

        return run

    def onnx_int8(self, side):
        from onnxruntime.quantization import QuantType, quantize_dynamic

        def write(path):
            quantize_dynamic(
                self._onnx(side), path, ["MatMul"], per_channel=True, weight_type=QuantType.QInt8
            )

        return self._session(self._kept(f"{side}-int8.onnx", write))

    def openvino_int8(self, side):
        import nncf
        import openvino

        def write(path):
            photos = self._images(side)
            quantized = nncf.quantize(
                openvino.convert_model(self._onnx(side)),
                nncf.Dataset(photos, _planar),
                subset_size=len(photos),
                model_type=nncf.ModelType.TRANSFORMER,
            )
            openvino.save_model(quantized, path)
            path.with_suffix(".bin").replace(self.folder / f"{side}-int8.bin")

        return self._compiled(self._kept(f"{side}-int8.xml", write))

    def _onnx(self, side):
        import copy

        import torch

        def write(path):
            model = copy.deepcopy(self._model)
            embeddings, count = model.vit.embeddings, (side // 16) ** 2 + 1
            if side != 224:
                table = embeddings.interpolate_pos_encoding(torch.zeros(1, count, 768), side, side)
                embeddings.position_embeddings = torch.nn.Parameter(table.detach())
                embeddings.image_size = embeddings.patch_embeddings.image_size = (side, side)
            blank = (torch.zeros(1, 3, side, side),)
            torch.onnx.export(model, blank, path, input_names=["x"], dynamo=False)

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
        return lambda image: session.run(None, {"x": _planar(image)})[0][0]

    def _compiled(self, path):
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self._threads}
        request = openvino.compile_model(path, "CPU", settings).create_infer_request()
        return lambda image: request.infer([_planar(image)])[0][0]


def _planar(image):
    return np.ascontiguousarray(image.transpose(2, 0, 1)[None])
