"""The readers for the families that transformers saves. Each amends a plain ViT."""

from dataclasses import replace
from typing import Any

from PIL import Image

from keras_janus.core.config import ViTConfig
from keras_janus.core.task import OutputKind
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.checkpoint import Checkpoint, pair, per_channel
from keras_janus.models.weights import BlockNames, Layout, PoolNames, Positions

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


def _read_encoder(checkpoint: Checkpoint, config: dict[str, Any], processor: str) -> Layout:
    """The checkpoint as a plain ViT, which each family's reader then amends.

    `config` holds the image model's keys. `processor` is the family's image processor, for a file
    that names none.
    """
    prefix = _backbone_prefix(checkpoint)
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
    return Layout(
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


def _backbone_prefix(checkpoint: Checkpoint) -> str:
    """What the backbone's tensor names start with: nothing, if it was saved without a head."""
    return checkpoint.prefix(f"{checkpoint.config['model_type']}.")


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


def read_vit(checkpoint: Checkpoint) -> Layout:
    return _read_encoder(checkpoint, checkpoint.config, processor="ViT")


_DISTILLED = ("cls_classifier", "distillation_classifier")


def read_deit(checkpoint: Checkpoint) -> Layout:
    """DeiT has a distillation token, which may have its own classifier."""
    plain = _read_encoder(checkpoint, checkpoint.config, processor="DeiT")
    distilled = any(name.startswith(_DISTILLED) for name in checkpoint.tensor_names)
    token = f"{_backbone_prefix(checkpoint)}embeddings.distillation_token"
    return replace(
        plain,
        special_tokens=plain.special_tokens | {token: 1},
        positions=plain.positions and replace(plain.positions, special=2),
        classifiers=_DISTILLED if distilled else plain.classifiers,
    ).configured(distillation_token=True, pooling="special" if distilled else "token")


_LAYER_SCALES = ("layer_scale1.lambda1", "layer_scale2.lambda1")


def read_dinov2(checkpoint: Checkpoint) -> Layout:
    """DINOv2 has layer scale, perhaps registers, and a classifier that also sees the patches."""
    newer = checkpoint.config["model_type"] == "dinov2_with_registers"
    defaults = {"patch_size": 16 if newer else 14, "layer_norm_eps": 1e-6, "mlp_ratio": 4}
    config: dict[str, Any] = defaults | checkpoint.config
    plain = _read_encoder(checkpoint, config, processor="Bit")
    mlp_dim, mlp = int(plain.config.hidden_dim * config["mlp_ratio"]), ("mlp.fc1", "mlp.fc2")
    if config.get("use_swiglu_ffn"):
        plain = plain.configured(gated_mlp=True, activation="silu")
        mlp_dim, mlp = (int(mlp_dim * 2 / 3) + 7) // 8 * 8, ("mlp.weights_in", "mlp.weights_out")
    registers = config.get("num_register_tokens", 4) if newer else 0
    name = f"{_backbone_prefix(checkpoint)}embeddings.register_tokens"
    return replace(
        plain,
        special_tokens=plain.special_tokens | ({name: registers} if newer else {}),
        positions=plain.positions and replace(plain.positions, antialias=newer),
        blocks=replace(
            plain.blocks,
            attention_norm="norm1",
            mlp_norm="norm2",
            mlp_input=mlp[:1],
            mlp_output=mlp[1],
            scales=_LAYER_SCALES,
        ),
        new_head={"pooling": "token_and_mean"},
    ).configured(
        mlp_dim=mlp_dim,
        num_registers=registers,
        layer_scale=True,
        pooling="token_and_mean" if plain.classifiers else "token",
    )


_DINOV3_DEFAULTS: dict[str, Any] = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 6,
    "layer_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "num_register_tokens": 0,
    "key_bias": False,
}


def read_dinov3(checkpoint: Checkpoint) -> Layout:
    """DINOv3 has registers, and rotary positions in place of a table."""
    config, prefix = _DINOV3_DEFAULTS | checkpoint.config, _backbone_prefix(checkpoint)
    plain = _read_encoder(checkpoint, config, processor="DINOv3")
    registers, gated = config["num_register_tokens"], bool(config.get("use_gated_mlp"))
    qkv = {role: f"attention.{role[0]}_proj" for role in ("query", "key", "value")}
    biases = [f"{qkv[role]}.bias" if config.get(f"{role}_bias", True) else None for role in qkv]
    optional = {"proj_bias": ("o_proj",), "mlp_bias": ("gate_proj", "up_proj", "down_proj")}
    blocks = checkpoint.prefix(f"{prefix}model.") or prefix  # Versions of transformers differ here.
    return replace(
        plain,
        projection=f"{prefix}embeddings.patch_embeddings",
        special_tokens=plain.special_tokens | {f"{prefix}embeddings.register_tokens": registers},
        positions=None,
        blocks=BlockNames(
            path=f"{blocks}layer.{{}}",
            attention_norm="norm1",
            qkv=tuple(qkv.values()),
            qkv_biases=tuple(biases),
            attention_output="attention.o_proj",
            mlp_norm="norm2",
            mlp_input=("mlp.gate_proj", "mlp.up_proj") if gated else ("mlp.up_proj",),
            mlp_output="mlp.down_proj",
            scales=_LAYER_SCALES,
        ),
        final_norm=f"{prefix}norm",
        unbiased=tuple(n for key in optional if not config.get(key, True) for n in optional[key]),
        new_head={"pooling": "token_and_mean"},
    ).configured(
        num_registers=registers,
        rotary_base=config["rope_theta"],
        gated_mlp=gated,
        layer_scale=True,
    )


# The classifier's norm takes PyTorch's default, whatever the config says.
_FC_NORM_EPSILON = 1e-5


def read_videomae(checkpoint: Checkpoint) -> Layout:
    """VideoMAE has tubelets, fixed positions and no class token."""
    config = checkpoint.config
    plain = _read_encoder(checkpoint, config, processor="VideoMAE")
    video = replace(
        plain,
        special_tokens={},
        positions=plain.positions and replace(plain.positions, name=None),
        blocks=replace(plain.blocks, qkv_biases=_videomae_biases(checkpoint, plain)),
        ignored=(*plain.ignored, "encoder_to_decoder.", "mask_token"),
    ).configured(
        image_shape=(config.get("num_frames", 16), *plain.config.image_shape),
        tubelet_size=config.get("tubelet_size", 2),
        class_token=False,
        pooling="mean",
        proportional_attention=False,
    )
    if not config.get("use_mean_pooling", True):
        pooling = "first_patch" if plain.classifiers else "mean"
        return video.configured(pooling=pooling, head_norm="tokens")
    if plain.classifiers:
        return replace(video, final_norm="fc_norm").configured(head_norm_epsilon=_FC_NORM_EPSILON)
    return replace(video, final_norm=None).configured(head_norm="none")


def _videomae_biases(checkpoint: Checkpoint, plain: Layout) -> tuple[str | None, ...]:
    config = checkpoint.config
    if not config.get("qv_bias", config.get("qkv_bias", True)):
        return (None, None, None)
    # Versions of transformers differ on where these go, and on whether the keys have one.
    query, key, value = (f"{name}.bias" for name in plain.blocks.qkv)
    if not any(name.endswith(query) for name in checkpoint.tensor_names):
        query, value = "attention.attention.q_bias", "attention.attention.v_bias"
    has_key_bias = any(name.endswith(key) for name in checkpoint.tensor_names)
    return (query, key if has_key_bias else None, value)


# What each family's config means by leaving a key out, where a plain ViT's means something else.
TOWER_DEFAULTS: dict[str, dict[str, Any]] = {
    "clip": {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "siglip": {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
}


def read_clip(checkpoint: Checkpoint) -> Layout:
    plain, prefix = _read_tower(checkpoint, "clip", "CLIP", special=1)
    tower = replace(
        plain,
        special_tokens={f"{prefix}embeddings.class_embedding": 1},
        embedding_norm=f"{prefix}pre_layrnorm",
        unbiased=("patch_embedding", "visual_projection"),
    ).configured(embedding_norm=True)
    if tower.classifiers:  # It reads the patches before the last norm.
        ignored = (*tower.ignored, f"{tower.final_norm}.")
        tower = replace(tower, final_norm=None, ignored=ignored)
        return tower.configured(pooling="mean", head_norm="none")
    if "visual_projection.weight" not in checkpoint.tensor_names:
        return tower
    return replace(tower, pre_logits="visual_projection").configured(
        pre_logits_dim=checkpoint.config.get("projection_dim", 512), pre_logits_activation="linear"
    )


def read_siglip(checkpoint: Checkpoint) -> Layout:
    plain, prefix = _read_tower(checkpoint, "siglip", "Siglip", special=0)
    tower = replace(plain, special_tokens={}).configured(
        class_token=False, pooling="mean", head_norm="tokens"
    )
    pool = PoolNames(
        f"{prefix}head", "probe", ("attention.in_proj_",), "attention.out_proj", "layernorm"
    )
    if tower.classifiers or f"{pool.path}.probe" not in checkpoint.tensor_names:
        return replace(tower, ignored=(*tower.ignored, f"{pool.path}."))
    return replace(tower, pool=pool).configured(
        pooling="attention", pooling_mlp_dim=tower.config.mlp_dim
    )


def tower_config(checkpoint: Checkpoint, tower: str) -> dict[str, Any]:
    """The keys that the config gives the "vision" or "text" tower."""
    config = checkpoint.config
    # In old files the second key overrules the first.
    return (config.get(f"{tower}_config") or {}) | (config.get(f"{tower}_config_dict") or {})


def tower_block_names(prefix: str) -> BlockNames:
    qkv = tuple(f"self_attn.{role}_proj" for role in "qkv")
    return BlockNames(
        path=f"{prefix}encoder.layers.{{}}",
        attention_norm="layer_norm1",
        qkv=qkv,
        qkv_biases=tuple(f"{name}.bias" for name in qkv),
        attention_output="self_attn.out_proj",
        mlp_norm="layer_norm2",
        mlp_input=("mlp.fc1",),
        mlp_output="mlp.fc2",
    )


def _read_tower(
    checkpoint: Checkpoint, family: str, processor: str, special: int
) -> tuple[Layout, str]:
    alone = checkpoint.config["model_type"] != family
    vision = checkpoint.config if alone else tower_config(checkpoint, "vision")
    config = TOWER_DEFAULTS[family] | vision
    plain = _read_encoder(checkpoint, config, processor)
    prefix, table = checkpoint.prefix("vision_model."), "embeddings.position_embedding.weight"
    return replace(
        plain,
        projection=f"{prefix}embeddings.patch_embedding",
        positions=plain.positions and Positions(prefix + table, plain.positions.grid, special),
        blocks=tower_block_names(prefix),
        final_norm=f"{prefix}post_layernorm",
        ignored=("text_model.", "text_projection.", "logit_", f"{prefix}embeddings.position_ids"),
    ), prefix
