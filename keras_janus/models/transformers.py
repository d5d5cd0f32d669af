"""The families that transformers saves. Each amends a plain ViT, and is a row of `FAMILIES`."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

from keras_janus.core.config import ViTConfig
from keras_janus.core.task import OutputKind
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.checkpoint import Checkpoint, pair, per_channel
from keras_janus.models.weights import Layout

Config = dict[str, Any]

# As transformers' pipeline decides it. For any other problem, the number of classes does.
_KINDS: dict[Any, OutputKind] = {"regression": "embedding", "multi_label_classification": "sigmoid"}
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}

# What each image processor assumes for a key that its file leaves out. Its `size` also shows what
# a bare number means in an old file: a square, or the shorter side.
_CROPPING = {"do_center_crop": True, "crop_size": 224, "size": {"shortest_edge": 224}}
_CLIP = {
    **_CROPPING,
    "resample": 3,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224},
    "DeiT": {**_CROPPING, "size": 256, "resample": 3},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "VideoMAE": _CROPPING,
    "Siglip": {"size": 224, "resample": 3},
    "DINOv3": {
        "size": 224,
        "image_mean": (0.485, 0.456, 0.406),
        "image_std": (0.229, 0.224, 0.225),
    },
}


def read(checkpoint: Checkpoint) -> Layout:
    """The checkpoint as a plain ViT, amended by its family."""
    family = FAMILIES[checkpoint.config["model_type"]]
    config = tower_config(checkpoint, "vision")
    preprocessing = _read_preprocessing(checkpoint, config, family.processor)
    patch, other_side = pair(config.get("patch_size", 16))
    if patch != other_side or patch < 1:
        raise checkpoint.unsupported("patches must be square", patch_size=config["patch_size"])
    labels = _labels(checkpoint)
    model = ViTConfig(
        image_shape=(*preprocessing.size, config.get("num_channels", 3)),
        patch_size=patch,
        num_layers=config.get("num_hidden_layers", 12),
        num_heads=config.get("num_attention_heads", 12),
        hidden_dim=config.get("hidden_size", 768),
        mlp_dim=config.get("intermediate_size", 3072),
        num_classes=len(labels) if labels else None,
        activation=activation_of(config),
        layer_norm_epsilon=config.get("layer_norm_eps", 1e-12),
        dropout_rate=config.get("hidden_dropout_prob", 0.0),
        crop_to_patches=any(side % patch for side in preprocessing.size),
    )
    height, width = pair(config.get("image_size", 224))
    plain = Layout(
        config=model,
        preprocessing=preprocessing,
        labels=labels,
        table_grid=(height // patch, width // patch),
        output_kind=_KINDS.get(checkpoint.config.get("problem_type")) if labels else None,
        classifiers=("classifier",) if labels else (),
        unbiased=() if config.get("qkv_bias", True) else Layout.qkv,
    )
    return family.amend(plain, config, checkpoint)


def tower_config(checkpoint: Checkpoint, tower: str) -> Config:
    """The keys for the "vision" or "text" tower, which in most families is the whole model."""
    config, name = checkpoint.config, checkpoint.config["model_type"]
    if name in ("clip", "siglip"):  # In old files the second key overrules the first.
        config = (config.get(f"{tower}_config") or {}) | (config.get(f"{tower}_config_dict") or {})
    return FAMILIES[name].defaults | config


def activation_of(config: Config) -> str:
    activation: str = config.get("hidden_act", "gelu")
    return _ACTIVATIONS.get(activation, activation)


def _labels(checkpoint: Checkpoint) -> list[str] | None:
    config = checkpoint.config
    classifies = any("Classification" in name for name in config.get("architectures") or ())
    if not classifies and not any("classifier." in name for name in checkpoint.tensors):
        return None
    unnamed = {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    names = config.get("id2label") or unnamed
    return [names[key] for key in sorted(names, key=int)]


def _read_preprocessing(checkpoint: Checkpoint, model: Config, processor: str) -> Preprocessing:
    saved = _processor_config(checkpoint)
    if saved is None:
        warnings.warn(
            f"{checkpoint.name} has no preprocessor_config.json. Unless you pass `preprocessing`, "
            "images get a bilinear resize and are scaled to [-1, 1].",
            stacklevel=2,
        )
        saved, processor = {"size": model.get("image_size", 224)}, "ViT"
    kind = saved.get("image_processor_type") or saved.get("feature_extractor_type") or processor
    defaults = next((d for name, d in _PROCESSORS.items() if kind.startswith(name)), None)
    if defaults is None:
        rule = f"the image processor must be one of {list(_PROCESSORS)}"
        raise checkpoint.unsupported(rule, image_processor_type=kind)
    config = {**defaults, **{key: value for key, value in saved.items() if value is not None}}

    size = config["size"]
    if isinstance(size, int) and isinstance(defaults["size"], dict):
        size = {"shortest_edge": size}
    resize = (size.get("shortest_edge") if isinstance(size, dict) else None) or pair(size)
    crop = pair(config.get("crop_size", resize) if config.get("do_center_crop") else resize)
    if not config.get("do_resize", True):  # Its images come at the right size already.
        crop = crop if config.get("do_center_crop") else pair(model["image_size"])
        resize = crop
    channels, normalize = model.get("num_channels", 3), config.get("do_normalize", True)
    return Preprocessing(
        size=crop,
        resize=None if resize == crop else resize,
        interpolation=Image.Resampling(config.get("resample", 2)).name.lower(),
        scale=config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0,
        mean=per_channel(config.get("image_mean", 0.5) if normalize else 0.0, channels),
        std=per_channel(config.get("image_std", 0.5) if normalize else 1.0, channels),
    )


def _processor_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    own_files = ("preprocessor_config.json", "video_preprocessor_config.json")
    config = checkpoint.read_json(*own_files, "processor_config.json")
    if config is None:
        return None
    # A processor_config.json may say nothing of images, and the file that does may be out of reach.
    nested = config.get("image_processor") or config.get("video_processor")
    return nested or checkpoint.read_json(*own_files)


def _deit(plain: Layout, config: Config, checkpoint: Checkpoint) -> Layout:
    """DeiT has a distillation token, which may have its own classifier."""
    deit = plain.changed(distillation_token=True, table_tokens=2)
    both = ("cls_classifier", "distillation_classifier")
    distilled = any(name.startswith(both) for name in checkpoint.tensors)
    return deit.changed(pooling="special", classifiers=both) if distilled else deit


_DINO: Config = {
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
    "layer_scale": True,
    "new_pooling": "token_and_mean",
}


def _dinov2(plain: Layout, config: Config, checkpoint: Checkpoint) -> Layout:
    """DINOv2 has layer scale, perhaps registers, and a classifier that also sees the patches."""
    mlp_dim = int(plain.config.hidden_dim * config.get("mlp_ratio", 4))
    dino = plain.changed(
        **_DINO,
        mlp_input=("mlp.fc1",),
        mlp_output="mlp.fc2",
        mlp_dim=mlp_dim,
        pooling="token_and_mean" if plain.classifiers else "token",
    )
    if config["model_type"] == "dinov2_with_registers":
        dino = dino.changed(num_registers=config.get("num_register_tokens", 4), antialias=True)
    if not config.get("use_swiglu_ffn"):
        return dino
    return dino.changed(
        mlp_input=("mlp.weights_in",),
        mlp_output="mlp.weights_out",
        mlp_dim=(int(mlp_dim * 2 / 3) + 7) // 8 * 8,
        gated_mlp=True,
        activation="silu",
    )


def _dinov3(plain: Layout, config: Config, checkpoint: Checkpoint) -> Layout:
    """DINOv3 has registers, and rotary positions in place of a table."""
    gated = bool(config.get("use_gated_mlp"))
    biases = {"q": "query", "k": "key", "v": "value", "o": "proj"}
    biases |= dict.fromkeys(("gate", "up", "down"), "mlp")
    return plain.changed(
        **_DINO,
        projection="embeddings.patch_embeddings",
        block="layer.{}.",
        qkv=tuple(f"attention.{role}_proj" for role in "qkv"),
        attention_output="attention.o_proj",
        mlp_input=("mlp.gate_proj", "mlp.up_proj") if gated else ("mlp.up_proj",),
        mlp_output="mlp.down_proj",
        final_norm="norm",
        unbiased=tuple(f"{x}_proj" for x in biases if not config.get(f"{biases[x]}_bias", True)),
        num_registers=config.get("num_register_tokens", 0),
        rotary_base=config.get("rope_theta", 100.0),
        gated_mlp=gated,
    )


def _videomae(plain: Layout, config: Config, checkpoint: Checkpoint) -> Layout:
    """VideoMAE has tubelets, fixed positions and no class token."""
    video = plain.ignoring("encoder_to_decoder.", "mask_token").changed(
        **_videomae_biases(config, checkpoint),
        positions=None,
        image_shape=(config.get("num_frames", 16), *plain.config.image_shape),
        tubelet_size=config.get("tubelet_size", 2),
        class_token=False,
        pooling="mean",
        proportional_attention=False,
    )
    if not config.get("use_mean_pooling", True):
        pooling = "first_patch" if plain.classifiers else "mean"
        return video.changed(pooling=pooling, head_norm="tokens")
    if plain.classifiers:  # Their norm takes PyTorch's default, whatever the config says.
        return video.changed(final_norm="fc_norm", head_norm_epsilon=1e-5)
    return video.changed(head_norm="none")


def _videomae_biases(config: Config, checkpoint: Checkpoint) -> Config:
    """Versions of transformers differ on where these go, and on whether the keys have one."""
    if not config.get("qv_bias", config.get("qkv_bias", True)):
        return {"unbiased": Layout.qkv}
    if not any(name.endswith("query.bias") for name in checkpoint.tensors):
        return {"qv_biases": ("attention.attention.q_bias", "attention.attention.v_bias")}
    has_key_bias = any(name.endswith("key.bias") for name in checkpoint.tensors)
    return {"unbiased": () if has_key_bias else ("key",)}


TOWER_NAMES: Config = {
    "projection": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding.weight",
    "block": "encoder.layers.{}.",
    "attention_norm": "layer_norm1",
    "qkv": tuple(f"self_attn.{role}_proj" for role in "qkv"),
    "attention_output": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp_input": ("mlp.fc1",),
    "mlp_output": "mlp.fc2",
    "final_norm": "post_layernorm",
    "ignored": ("text_model.", "text_projection.", "logit_", "embeddings.position_ids"),
}


def _clip(plain: Layout, config: Config, checkpoint: Checkpoint) -> Layout:
    tower = plain.changed(
        **TOWER_NAMES,
        special_tokens=("embeddings.class_embedding", *plain.special_tokens[1:]),
        unbiased=("patch_embedding", "visual_projection"),
        embedding_norm=True,
    )
    if tower.classifiers:  # It reads the patches before the last norm.
        return tower.ignoring("post_layernorm.").changed(pooling="mean", head_norm="none")
    if "visual_projection.weight" not in checkpoint.tensors:
        return tower
    width = checkpoint.config.get("projection_dim", 512)
    return tower.changed(pre_logits_dim=width, pre_logits_activation="linear")


def _siglip(plain: Layout, config: Config, checkpoint: Checkpoint) -> Layout:
    tower = plain.changed(
        **TOWER_NAMES, table_tokens=0, class_token=False, pooling="mean", head_norm="tokens"
    )
    if tower.classifiers or "head.probe" not in checkpoint.tensors:
        return tower.ignoring(tower.pool)
    return tower.changed(pooling="attention", pooling_mlp_dim=tower.config.mlp_dim)


class Family(NamedTuple):
    amend: Callable[[Layout, Config, Checkpoint], Layout]
    processor: str  # For a file that names none.
    defaults: Config  # What its config means by leaving a key out, where a ViT's means otherwise.


_DINOV3_SIZES = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
FAMILIES = {
    "vit": Family(lambda plain, *_: plain, "ViT", {}),
    "deit": Family(_deit, "DeiT", {}),
    "dinov2": Family(_dinov2, "Bit", {"layer_norm_eps": 1e-6, "patch_size": 14}),
    "dinov2_with_registers": Family(_dinov2, "Bit", {"layer_norm_eps": 1e-6}),
    "dinov3_vit": Family(
        _dinov3, "DINOv3", {"layer_norm_eps": 1e-5, "key_bias": False, **_DINOV3_SIZES}
    ),
    "videomae": Family(_videomae, "VideoMAE", {}),
    "clip": Family(
        _clip, "CLIP", {"layer_norm_eps": 1e-5, "hidden_act": "quick_gelu", "patch_size": 32}
    ),
    "siglip": Family(_siglip, "Siglip", {"layer_norm_eps": 1e-6, "hidden_act": "gelu_tanh"}),
}
FAMILIES |= {f"{name}_vision_model": FAMILIES[name] for name in ("clip", "siglip")}
