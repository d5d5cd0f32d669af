"""What the families saved by transformers have in common."""

from typing import Any

from PIL import Image

from keras_janus.checkpoints.reading import BlockNames, Positions, Reading
from keras_janus.checkpoints.source import Checkpoint, pair, per_channel
from keras_janus.core.config import ViTConfig
from keras_janus.core.task import OutputKind
from keras_janus.media.preprocessing import Preprocessing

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


def read_encoder(checkpoint: Checkpoint, config: dict[str, Any], processor: str) -> Reading:
    """The checkpoint as a plain ViT, which each family's reader then amends.

    `config` holds the image model's keys. `processor` is the family's image processor, for a file
    that names none.
    """
    prefix = backbone_prefix(checkpoint)
    preprocessing = _read_preprocessing(checkpoint, config, processor)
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
    qkv = tuple(f"attention.attention.{role}" for role in ("query", "key", "value"))
    return Reading(
        model,
        preprocessing,
        projection=f"{prefix}embeddings.patch_embeddings.projection",
        special_tokens={f"{prefix}embeddings.cls_token": 1},
        positions=Positions(
            f"{prefix}embeddings.position_embeddings", (height // patch, width // patch)
        ),
        blocks=BlockNames(
            path=f"{prefix}encoder.layer.{{}}",
            attention_norm="layernorm_before",
            qkv=qkv,
            qkv_biases=tuple(f"{n}.bias" if config.get("qkv_bias", True) else None for n in qkv),
            attention_output="attention.output.dense",
            mlp_norm="layernorm_after",
            mlp_input=("intermediate.dense",),
            mlp_output="output.dense",
        ),
        final_norm=f"{prefix}layernorm",
        classifiers=("classifier",) if labels else (),
        labels=labels,
        output_kind=_output_kind(checkpoint) if labels else None,
        # transformers' own classifiers leave the pooler out too.
        ignored=(f"{prefix}embeddings.mask_token", f"{prefix}pooler.", "decoder."),
    )


def activation_of(config: dict[str, Any]) -> str:
    activation = config.get("hidden_act", "gelu")
    return _ACTIVATIONS.get(activation, activation)


def backbone_prefix(checkpoint: Checkpoint) -> str:
    """What the backbone's tensor names start with: nothing, if it was saved without a head."""
    prefix = f"{checkpoint.config['model_type']}."
    return prefix if any(name.startswith(prefix) for name in checkpoint.tensor_names) else ""


def _labels(checkpoint: Checkpoint) -> list[str] | None:
    config = checkpoint.config
    classifies = any("Classification" in name for name in config.get("architectures") or ())
    if not classifies and not any("classifier." in name for name in checkpoint.tensor_names):
        return None
    unnamed = {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    names = config.get("id2label") or unnamed
    return [names[key] for key in sorted(names, key=int)]


def _output_kind(checkpoint: Checkpoint) -> OutputKind | None:
    """As transformers' pipeline decides it; None leaves it to the number of classes."""
    problem = checkpoint.config.get("problem_type")
    if problem == "regression":
        return "embedding"
    return "sigmoid" if problem == "multi_label_classification" else None


def _read_preprocessing(
    checkpoint: Checkpoint, model: dict[str, Any], processor: str
) -> Preprocessing:
    saved = _processor_config(checkpoint)
    if saved is None:
        checkpoint.warnings.append(
            f"{checkpoint.name} has no preprocessor_config.json. Unless you pass `preprocessing`, "
            "images get a bilinear resize and are scaled to [-1, 1]."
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
