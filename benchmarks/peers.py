"""ViT-B in transformers and in ONNX Runtime, for the benchmarks that compare with them."""

from pathlib import Path

import numpy as np

MODEL = "google/vit-base-patch16-224"
NAMES = ("transformers, PyTorch", "ONNX Runtime float32", "ONNX Runtime int8")


def load_peers(threads, folder=Path("build")):
    """Functions from one normalised, channels-last image to its logits, by name."""
    import onnxruntime
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from transformers import ViTForImageClassification

    torch.set_num_threads(threads)
    model = ViTForImageClassification.from_pretrained(MODEL).eval()
    full, small = folder / "vit.onnx", folder / "vit-int8.onnx"
    if not small.exists():
        folder.mkdir(exist_ok=True)
        torch.onnx.export(
            model, (torch.zeros(1, 3, 224, 224),), full, input_names=["x"], dynamo=False
        )
        quantize_dynamic(full, small, ["MatMul"], per_channel=True, weight_type=QuantType.QInt8)

    def planar(image):
        return np.ascontiguousarray(image.transpose(2, 0, 1)[None])

    @torch.inference_mode()
    def in_torch(image):
        return model(torch.from_numpy(planar(image))).logits[0].numpy()

    def in_onnx(path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        return lambda image: session.run(None, {"x": planar(image)})[0][0]

    return dict(zip(NAMES, [in_torch, in_onnx(full), in_onnx(small)], strict=True))
