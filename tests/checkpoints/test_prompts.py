import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_janus as kj
from keras_janus.models.checkpoint import Checkpoint
from keras_janus.models.text import encode, tokenize
from tests.checkpoints.inputs import (
    FIXTURES,
    MIXED_TEXTS,
    REAL_PROMPTS,
    TEXT_MODELS,
    TINY,
    real_photo,
)

pytest.importorskip("tokenizers")
SIGLIP = "google/siglip-base-patch16-224"
ENDS = {"clip": (62, 63), "siglip": (1,)}


def spoken(family):
    """A tiny checkpoint, whose word for id 5 is `w5`; its oracle; and the oracle's texts."""
    oracle = dict(np.load(TINY / family / "expected.npz"))
    rows = ([i for i in row if i not in ENDS[family]] for row in oracle["input_ids"])
    return TINY / family, oracle, [" ".join(f"w{i}" for i in row) for row in rows]


def outputs(model, images):
    return keras.ops.convert_to_numpy(model(images))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize("family", ENDS)
def test_text_vectors_are_transformers(family):
    oracle = np.load(TINY / family / "expected.npz")
    got = encode(Checkpoint(TINY / family), oracle["input_ids"], oracle["text_embeds"].shape[1])
    np.testing.assert_allclose(got, oracle["text_embeds"], atol=1e-5)


@pytest.mark.parametrize(("family", "kind"), [("clip", "softmax"), ("siglip", "sigmoid")])
def test_logits_are_transformers_and_need_no_text_model(family, kind, tmp_path):
    folder, oracle, texts = spoken(family)
    kj.ViT.from_preset(folder, prompts=texts).save(tmp_path / "named.keras")
    model = keras.saving.load_model(tmp_path / "named.keras")
    assert (model.labels, model.output_kind) == (texts, kind)
    got = outputs(model, oracle["pixels"])
    np.testing.assert_allclose(got, oracle["logits_per_image"], rtol=0, atol=5e-5)


def test_a_template_is_filled_with_each_name():
    folder, oracle, texts = spoken("siglip")
    name, rest = texts[0].split(" ", 1)
    for prompts in ([f"{{}} {rest}", name], {name: f"{{label}} {rest}"}):
        model = kj.ViT.from_preset(folder, prompts=prompts)
        assert model.labels == [name]
        got = outputs(model, oracle["pixels"])
        np.testing.assert_allclose(got, oracle["logits_per_image"][:, :1], atol=5e-5)


@pytest.mark.parametrize("lower", [True, False])
def test_case_is_dropped_where_the_tokenizers_config_says_so(edited, lower):
    folder = edited("siglip")
    tokenizer = json.loads((folder / "tokenizer.json").read_text()) | {"normalizer": None}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    options = {"tokenizer_class": "GemmaTokenizer", "do_lower_case": lower}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    assert (tokenize(Checkpoint(folder), ["W5 w6"])[0, :2].tolist() == [5, 6]) == lower


@pytest.mark.real_model
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_tokens_are_transformers_on_mixed_case_and_punctuation(name, monkeypatch):
    monkeypatch.setattr(Checkpoint, "tensors", {"logit_scale"})  # Spares the weights' download.
    expected = json.loads((Path(__file__).parent / "tokens.json").read_text())[name]
    assert tokenize(Checkpoint(name), MIXED_TEXTS).tolist() == expected


def test_a_labels_prompts_are_averaged():
    folder, oracle, texts = spoken("clip")
    model = kj.ViT.from_preset(folder, prompts={"two": texts[:2], "one": texts[2]})
    vectors, images = unit(oracle["text_embeds"]), unit(oracle["logits"])
    scale = oracle["logits_per_image"][0, 0] / (images[0] @ vectors[0])
    expected = scale * images @ np.stack([unit(vectors[0] + vectors[1]), vectors[2]]).T
    assert model.labels == ["two", "one"]
    np.testing.assert_allclose(outputs(model, oracle["pixels"]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("siglip", {"prompts": "w5"}, "must be a list of texts.*prompts='w5'"),
        ("siglip", {"prompts": []}, "Received: 0"),
        ("siglip", {"prompts": ["w5", " "]}, "must be a text"),
        ("siglip", {"prompts": {"a": 3}}, "Received: 3 for 'a'"),
        ("siglip", {"prompts": ["w5", "w5"]}, "'w5' twice"),
        ("siglip", {"prompts": ["w5 " * 12]}, "at most 12 tokens. Received: 13"),
        ("siglip", {"prompts": ["</>"]}, "must hold a word"),
        ("siglip", {"prompts": ["w5"], "labels": ["a"]}, r"\{label: prompt\}"),
        ("clip", {"prompts": ["w5"]}, "at least two"),
    ],
)
def test_bad_prompts_are_named(family, arguments, message):
    with pytest.raises(ValueError, match=message):
        kj.ViT.from_preset(spoken(family)[0], **arguments)


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        (TINY / "vit", "need a CLIP or SigLIP"),
        (FIXTURES / "siglip_classifier", "with its text tower"),
    ],
)
def test_a_checkpoint_that_cannot_read_is_named(folder, message):
    with pytest.raises(ValueError, match=message):
        kj.ViT.from_preset(folder, prompts=["a", "b"])


def test_a_missing_or_damaged_tokenizer_is_named(edited):
    path = edited("clip") / "tokenizer.json"
    path.write_text("{}")
    with pytest.raises(ValueError, match=r"tokenizer\.json of .* is damaged"):
        kj.ViT.from_preset(path.parent, prompts=["a", "b"])
    path.unlink()
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        kj.ViT.from_preset(path.parent, prompts=["a", "b"])


@pytest.mark.real_model
def test_the_real_siglip_gives_transformers_logits(references):
    model = kj.ViT.from_preset(SIGLIP, prompts=REAL_PROMPTS)
    got = outputs(model, model.preprocess(real_photo()))
    np.testing.assert_allclose(got, references["real/siglip"], rtol=0, atol=1e-3)


@pytest.mark.real_model
@pytest.mark.skipif(
    "KERAS_JANUS_DATA" not in os.environ,
    reason="KERAS_JANUS_DATA must name the reference data, whose images cannot be shipped",
)
@pytest.mark.parametrize("key", ["siglip_image", "siglip_logits", "dinov2_registers"])
@pytest.mark.slow
def test_real_models_on_the_reference_images(key):
    data = Path(os.environ["KERAS_JANUS_DATA"])
    oracle = np.load(data / "real-models.npz")
    name = SIGLIP if "siglip" in key else "facebook/dinov2-with-registers-small"
    model = kj.ViT.from_preset(name, prompts=oracle["siglip_prompts"] if "logits" in key else None)
    images = model.preprocess([data / "imagenet-val" / "eval" / file for file in oracle["files"]])
    assert np.abs(outputs(model, images) - oracle[key]).max() < 1e-3 * oracle[key].std()
