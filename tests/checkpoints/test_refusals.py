import json
import shutil

import numpy as np
import pytest

import keras_janus as kj
from tests.checkpoints.inputs import FIXTURES, TINY

BIAS = "vit.encoder.layer.0.output.dense.bias"


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("vit", {"model_type": "swin"}, "model_type='swin'"),
        ("vit", {"hidden_act": "mish"}, "activation='mish'"),
        ("vit", {"patch_size": [8, 4]}, r"patch_size=\[8, 4\]"),
        ("vit", {"image_size": "large"}, "malformed.*'large'"),
        ("vit", {"num_hidden_layers": 3}, "16 tensors .* not use: vit.encoder.layer.3"),
        ("dinov2", {"use_swiglu_ffn": True}, "lacks the tensor .*weights_in"),
        ("siglip", {"model_type": "siglip2"}, "model_type='siglip2'"),
        ("timm", {"architecture": "resnet18"}, "architecture='resnet18'"),
        ("timm", {"architecture": "vit_base_patch16_rope_224"}, "architecture='vit_base"),
        ("timm", {"model_args": {"qk_norm": True}}, "qk_norm=True"),
        ("timm", {"model_args": {"global_pool": "max"}}, "global_pool='max'"),
        ("timm", {"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode='border'"),
    ],
)
def test_an_unsupported_config_is_named(edited, family, config, message):
    with pytest.raises(ValueError, match=message):
        kj.ViT.from_preset(edited(family, **config))


@pytest.mark.parametrize(
    ("family", "edit", "message"),
    [
        ("vit", lambda t: t.pop(BIAS), f"lacks the tensor {BIAS}"),
        ("vit", lambda t: t.update({BIAS: t[BIAS][:5]}), rf"{BIAS} .* \(5,\), .* \(32,\)"),
        ("vit", lambda t: t.update({BIAS: np.zeros(32, np.int8)}), f"{BIAS} .* dtype='I8'"),
        ("vit", lambda t: [t.pop(f"classifier.{n}") for n in ("weight", "bias")], "classifier"),
        ("deit", lambda t: t.pop("distillation_classifier.bias"), "distillation_classifier.bias"),
        ("timm", lambda t: t.update({"norm_pre.bias": t["norm.bias"]}), "not use: norm_pre.bias"),
    ],
)
def test_a_wrong_tensor_is_named(edited, family, edit, message):
    with pytest.raises(ValueError, match=message):
        kj.ViT.from_preset(edited(family, edit))


def test_pickled_weights_are_named_and_left_alone(edited):
    folder = edited("timm")
    (folder / "model.safetensors").rename(folder / "weights.pth")
    with pytest.raises(ValueError, match=r"weights\.pth .* convert them to safetensors"):
        kj.ViT.from_preset(folder)


def test_a_damaged_missing_or_outside_shard_is_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "vit_sharded_bfloat16", tmp_path / "sharded")
    shard = max(folder.glob("model-*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{shard.name} .* is damaged"):
        kj.ViT.from_preset(folder)
    shard.rename(tmp_path / "outside")
    with pytest.raises(ValueError, match=f"lacks {shard.name}"):
        kj.ViT.from_preset(folder)
    index = {"weight_map": {BIAS: "../outside"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"shard='\.\./outside'"):
        kj.ViT.from_preset(folder)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("vit", {"num_heads": 2}, "need num_heads=4. Received: num_heads=2"),
        ("vit", {"layer_scale": True}, "Received: layer_scale=True"),
        ("vit", {"stem_filters": [8]}, r"Received: stem_filters=\[8\]"),
        ("vit", {"pooling": "mean"}, "Received: pooling='mean'"),
        ("vit", {"image_shape": 64}, r"\(height, width, 3\) .* image_shape=64"),
        ("vit", {"image_shape": (48, 48, 1)}, r"\(height, width, 3\)"),
        ("vit", {"image_shape": (50, 50, 3)}, "must divide the height"),
        ("videomae", {"image_shape": (32, 32, 3)}, r"\(frames, height, width, 3\)"),
        ("vit", {"num_classes": -1}, "num_classes=-1"),
        ("vit", {"num_classes": 3, "labels": ["a"]}, "1 labels, num_classes=3"),
        ("vit", {"num_labels": 3}, "no argument `num_labels`. Did you mean `num_classes`"),
        ("vit", {"device_map": "auto"}, r"no argument `device_map`\.$"),
        ("vit", {"revision": "v2"}, "is a folder. Received: revision='v2'"),
        ("vit", {"num_classes": 1, "output_kind": "softmax"}, "output_kind='softmax'"),
        ("dinov3", {"num_registers": 0}, "need num_registers=4"),
        ("dinov3", {"pooling": "attention"}, "need pooling='token'"),
        ("vit", {"labels": "cat"}, "labels='cat'"),
    ],
)
def test_an_override_that_the_weights_cannot_follow_is_named(family, overrides, message):
    with pytest.raises(ValueError, match=message):
        kj.ViT.from_preset(TINY / family, **overrides)
