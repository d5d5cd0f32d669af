"""The reader for KerasHub's `ViTImageClassifier`."""

from typing import Any

import keras
import numpy as np

from keras_janus.vit.ecosystem.reading import Block, Reading, is_a, unsupported

_FILTERS = {"lanczos3": "lanczos", "lanczos5": "lanczos", "area": "box"}


def recognises(model: keras.Model) -> bool:
    return is_a(model, "keras_hub", "ViTImageClassifier")


def read(model: keras.Model) -> Reading:
    backbone = model.backbone
    if backbone.data_format != "channels_last":
        raise unsupported("channels must come last", data_format=backbone.data_format)
    if model.pooling != "gap" and not (model.pooling == "token" and backbone.use_class_token):
        raise unsupported(
            "`pooling` must be 'gap', or 'token' with a class token",
            pooling=model.pooling,
            use_class_token=backbone.use_class_token,
        )
    embedding = backbone.get_layer("vit_patching_and_embedding")
    encoder = backbone.get_layer("vit_encoder")
    shape = tuple(backbone.image_shape)
    pre_logits = [model.intermediate_layer] if model.intermediate_dim else []
    return Reading(
        arguments={"image_shape": shape, "dropout_rate": backbone.dropout_rate},
        projection=embedding.patch_embedding,
        class_token=embedding.class_token if backbone.use_class_token else None,
        positions=embedding.position_embedding.embeddings,
        blocks=[
            Block(b.layer_norm_1, b.mha, b.layer_norm_2, b.mlp.dense_1, b.mlp.dense_2)
            for b in encoder.encoder_layers
        ],
        final_norm=encoder.layer_norm,
        dense_layers=[*pre_logits, model.output_dense],
        poolings=("token" if model.pooling == "token" else "mean_of_all",),
        preprocessing=_preprocessing(getattr(model.preprocessor, "image_converter", None), shape),
    )


def _preprocessing(converter: Any, shape: tuple[int, ...]) -> dict[str, Any] | None:
    if converter is None:
        return None
    if converter.pad_to_aspect_ratio:
        raise unsupported("its image converter must crop or stretch", pad_to_aspect_ratio=True)
    gain = np.broadcast_to(1.0 if converter.scale is None else converter.scale, shape[-1])
    offset = np.broadcast_to(0.0 if converter.offset is None else converter.offset, shape[-1])
    return {
        "resize": min(shape[:2]) if converter.crop_to_aspect_ratio else None,
        "interpolation": _FILTERS.get(converter.interpolation, converter.interpolation),
        "mean": (-offset / (255 * gain)).tolist(),
        "std": (1 / (255 * gain)).tolist(),
    }
