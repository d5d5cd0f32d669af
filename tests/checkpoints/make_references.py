"""Writes `fixtures/`: more tiny checkpoints, and what transformers and timm compute from them.

    python -m tests.checkpoints.make_references  # needs torch, transformers, timm, sentencepiece

Nothing here uses keras_janus, and the tests that read the results need no PyTorch.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers as hf
from timm.models._hub import save_for_hf
from transformers.models.videomae.modeling_videomae import get_sinusoid_encoding_table

from tests.checkpoints.inputs import (
    FIXTURES,
    MIXED_TEXTS,
    PROCESSORS,
    REAL_PROMPTS,
    TEXT_MODELS,
    TIMM_RECIPES,
    TINY,
    noise,
    photo,
    real_photo,
)

SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
    "num_labels": 3,
}
MLP = {**SMALL, "intermediate_size": 16}
VIDEO = {**MLP, "num_frames": 4, "decoder_hidden_size": 4, "decoder_intermediate_size": 4}
VIDEO |= {"decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 1}
TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2}
ACTIVATIONS = ("GELU", "GELUTanh", "QuickGELU", "ReLU", "SiLU")
TIMM_VARIANTS = {
    "timm_deit3": ("deit3_small_patch16_224", {}),
    "timm_distilled": ("deit_tiny_distilled_patch16_224", {}),
    "timm_gap": ("vit_medium_patch16_gap_256", {}),
    "timm_fc_norm": ("vit_tiny_patch16_224", {"global_pool": "avg", "act_layer": "gelu_tanh"}),
    "timm_headless": ("vit_small_patch14_dinov2", {"num_classes": 0}),
    "timm_registers": ("vit_small_patch14_reg4_dinov2", {}),
    "timm_swiglu": ("vit_giant_patch14_dinov2", {}),
    "timm_clip": ("vit_base_patch16_clip_quickgelu_224", {}),
    "timm_siglip": ("vit_base_patch32_siglip_256", {"num_classes": 0}),
    "timm_siglip_gap": ("vit_so400m_patch14_siglip_gap_384", {"img_size": 18}),
    "timm_dinov3": ("vit_small_patch16_dinov3", {"embed_dim": 16}),
    "timm_dinov3_gated": ("vit_small_plus_patch16_dinov3_qkvb", {"global_pool": "token"}),
}


def channels_first(shape):
    return torch.from_numpy(noise(shape)).movedim(-1, -3)


def shaken(model):
    # Fresh biases are 0 and fresh scales 1, which would hide a tensor in the wrong place.
    for parameter in model.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


def variants():
    def logits(model, x):
        return model(x).logits

    def pretrained_mean(model, x):
        return getattr(model, "videomae", model)(x).last_hidden_state.mean(1)

    cases = {
        "vit_headless": (
            hf.ViTModel(hf.ViTConfig(**MLP, qkv_bias=False, hidden_act="gelu_new")),
            lambda model, x: model(x).last_hidden_state[:, 0],
        ),
        "vit_sharded_bfloat16": (hf.ViTForImageClassification(hf.ViTConfig(**MLP)), logits),
        "deit_one_classifier": (hf.DeiTForImageClassification(hf.DeiTConfig(**MLP)), logits),
        "dinov2_headless": (
            hf.Dinov2Model(hf.Dinov2Config(**SMALL)),
            lambda model, x: model(x).pooler_output,
        ),
        "videomae_headless": (hf.VideoMAEModel(hf.VideoMAEConfig(**VIDEO)), pretrained_mean),
        "videomae_pretraining": (
            hf.VideoMAEForPreTraining(hf.VideoMAEConfig(**VIDEO, use_mean_pooling=False)),
            pretrained_mean,
        ),
    }
    for name, (model, output) in cases.items():
        model = shaken(model)
        if "sharded" in name:
            model.bfloat16().save_pretrained(FIXTURES / name, max_shard_size="2kB")
        else:
            model.save_pretrained(FIXTURES / name)
        processor = {"size": 16, "do_center_crop": False}
        (FIXTURES / name / "preprocessor_config.json").write_text(json.dumps(processor))
        shape = (4, 16, 16, 3) if "video" in name else (16, 16, 3)
        yield f"variant/{name}", output(model.float(), channels_first(shape))
    for name, (architecture, extra) in TIMM_VARIANTS.items():
        arguments = {**TIMM, "num_classes": 3, **extra}
        model = shaken(timm.create_model(architecture, **arguments))
        save_for_hf(model, FIXTURES / name, model_args=arguments, safe_serialization=True)
        side = arguments["img_size"]
        yield f"variant/{name}", model(channels_first((side, side, 3)))


def towers():
    """CLIP, SigLIP and DINOv3 as they are saved with other heads, or none."""
    text = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 4}
    both = {"vision_config": MLP, "text_config": text, "num_labels": 3}
    odd = {**MLP, "image_size": 18}
    gated = {**MLP, "hidden_size": 16, "use_gated_mlp": True, "hidden_act": "silu"}
    gated |= {"key_bias": True, "mlp_bias": False, "proj_bias": False, "rope_theta": 10.0}
    clip = hf.CLIPVisionConfig(**MLP, projection_dim=6)
    cases = {
        "clip_classifier": (hf.CLIPForImageClassification(hf.CLIPConfig(**both)), "logits"),
        "clip_vision": (hf.CLIPVisionModel(clip), "pooler_output"),
        "clip_projected": (hf.CLIPVisionModelWithProjection(clip), "image_embeds"),
        "siglip_classifier": (hf.SiglipForImageClassification(hf.SiglipConfig(**both)), "logits"),
        "siglip_vision": (hf.SiglipVisionModel(hf.SiglipVisionConfig(**odd)), "pooler_output"),
        "dinov3_gated": (hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**gated)), "pooler_output"),
    }
    for name, (model, output) in cases.items():
        shaken(model).save_pretrained(FIXTURES / name)
        side = 18 if name == "siglip_vision" else 16
        processor = {"size": {"height": side, "width": side}, "do_center_crop": False}
        (FIXTURES / name / "preprocessor_config.json").write_text(json.dumps(processor))
        yield f"variant/{name}", getattr(model(channels_first((side, side, 3))), output)


def resolutions():
    for height, width in ((32, 32), (64, 80)):
        x = channels_first((height, width, 3))
        for family, model_class in (
            ("vit", hf.ViTForImageClassification),
            ("deit", hf.DeiTForImageClassificationWithTeacher),
            ("dinov2", hf.Dinov2ForImageClassification),
        ):
            model = model_class.from_pretrained(TINY / family)
            options = {} if family == "dinov2" else {"interpolate_pos_encoding": True}
            yield f"resized/{family}/{height}x{width}", model(x, **options).logits
        model = timm.create_model(f"local-dir:{TINY / 'timm'}", pretrained=True).eval()
        model.set_input_size(img_size=(height, width))
        yield f"resized/timm/{height}x{width}", model(x)
        for family in ("clip", "siglip"):
            model = hf.AutoModel.from_pretrained(TINY / family)
            vectors = model.get_image_features(x, interpolate_pos_encoding=True).pooler_output
            yield f"resized/{family}/{height}x{width}", vectors
        model = hf.AutoModelForImageClassification.from_pretrained(TINY / "dinov2-registers")
        yield f"resized/dinov2-registers/{height}x{width}", model(x).logits
        model = hf.AutoModel.from_pretrained(TINY / "dinov3")
        yield f"resized/dinov3/{height}x{width}", model(x).pooler_output

    load = hf.VideoMAEForVideoClassification.from_pretrained
    model = load(TINY / "videomae", num_frames=12)
    yield "resized/videomae/12x32x32", model(channels_first((12, 32, 32, 3))).logits
    # transformers cannot resize a VideoMAE's positions, so PyTorch does it, frame by frame.
    model = load(TINY / "videomae", image_size=[48, 40])
    table = get_sinusoid_encoding_table(64, 32).reshape(4, 4, 4, 32).movedim(-1, 1)
    table = torch.nn.functional.interpolate(table, (6, 5), mode="bicubic").movedim(1, -1)
    model.videomae.embeddings.position_embeddings = table.reshape(1, -1, 32)
    yield "resized/videomae/8x48x40", model(channels_first((8, 48, 40, 3))).logits


def preprocessing():
    for name, (family, config) in PROCESSORS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "preprocessor_config.json").write_text(json.dumps(config))
            shutil.copy(TINY / family / "config.json", folder)
            processor = hf.AutoImageProcessor.from_pretrained(folder, backend="pil")
        pixels = [processor([photo(i)], return_tensors="pt").pixel_values for i in range(2)]
        yield f"pixels/{name}", torch.cat([x.flatten(0, -4) for x in pixels]).movedim(1, -1)
    for name, recipe in TIMM_RECIPES.items():
        transform = timm.data.create_transform(**recipe)
        yield f"pixels/{name}", torch.stack([transform(photo(i)) for i in range(2)]).movedim(1, -1)


def real_model():
    name = "facebook/dinov2-small"
    processor = hf.AutoImageProcessor.from_pretrained(name, backend="pil")
    inputs = processor(real_photo(), return_tensors="pt")
    yield "real/dinov2-small", hf.AutoModel.from_pretrained(name)(**inputs).pooler_output
    name = "google/siglip-base-patch16-224"
    processor = hf.AutoProcessor.from_pretrained(name, backend="pil")
    inputs = processor(real_photo(), REAL_PROMPTS, padding="max_length", return_tensors="pt")
    yield "real/siglip", hf.AutoModel.from_pretrained(name)(**inputs).logits_per_image


def write_tokens():
    options = {"padding": "max_length", "max_length": 64}
    tokens = {
        name: getattr(hf, kind).from_pretrained(name)(MIXED_TEXTS, **options).input_ids
        for name, kind in TEXT_MODELS.items()
    }
    Path(__file__).with_name("tokens.json").write_text(json.dumps(tokens) + "\n")


def timm_architectures():
    """The shape of each timm model whose name has no more than a family, a size and a patch."""
    sized = r"(clip_(quickgelu_)?|(siglip_)?(gap_)?)\d+(_miil)?"
    plain = rf"(vit|deit3?)_\w+?_patch\d+_({sized}|(reg4_)?dinov2|dinov3(_qkvb)?)"
    for name in timm.list_models():
        others = re.search(r"_(relpos|srelpos|pe|7b|intern300m|r\d+|resnet\w+|plus_clip)_", name)
        if re.fullmatch(plain, name) and not others:
            with torch.device("meta"):
                model = timm.create_model(name)
            block = model.blocks[0]
            shape = [model.embed_dim, len(model.blocks), block.attn.num_heads]
            shape += [block.mlp.fc2.in_features, model.num_prefix_tokens]
            biased = (
                block.attn.qkv.bias is not None or getattr(block.attn, "q_bias", None) is not None
            )
            scaled = hasattr(block, "gamma_1") or hasattr(block.ls1, "gamma")
            rows = 0 if model.pos_embed is None else model.pos_embed.shape[1]
            activation = ACTIVATIONS.index(type(block.mlp.act).__name__)
            yield (
                f"timm/{name}",
                [*shape, scaled, biased, rows, activation, round(1 / block.norm1.eps)],
            )


if __name__ == "__main__":
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    write_tokens()
    with torch.no_grad():
        parts = (variants, towers, resolutions, preprocessing, real_model, timm_architectures)
        results = {key: np.asarray(value) for part in parts for key, value in part()}
    np.savez_compressed(FIXTURES / "references.npz", **results)
