"""Teaching a model that has classes: at every level, in a cascade, and with a server."""

import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.cloud.server import ServerProcess
from tests.teaching.support import BLACK, COLOURS, OWN, answers, paint, wrong
from tests.workflow.support import RELEASED, colour_network

MEAN_COST = 0.2


@pytest.fixture
def taught(classifier, album):
    for name in ("yellow", "white"):
        classifier.teach(album / "taught" / name, label=name)
    return classifier


def test_new_classes_follow_the_old_whose_logits_stay(taught, tuned, album):
    results = answers(taught, album / "fresh")
    assert wrong(results) == {}
    assert {x.label: x.index for x in results.values()} == {
        name: index for index, name in enumerate([*OWN, "yellow", "white"])
    }
    expected = tuned(tuned.preprocess(list(results)))
    np.testing.assert_allclose([x.logits[:3] for x in results.values()], expected, atol=1e-4)


@pytest.mark.parametrize("rules", [{"cost": 0.7}, {"cost": 0.01}, {"mean_cost": MEAN_COST}])
def test_lessons_hold_at_each_level(taught, album, rules):
    results = answers(taught, album / "fresh", **rules)
    assert wrong(results) == {}
    assert min(x.plan.cost for x in results.values()) <= next(iter(rules.values()))


def test_a_correction_beats_the_networks_own_answer(classifier, album):
    photo = album / "fresh" / "red" / "00.png"
    with kj.Client(classifier) as client:
        assert client.classify(photo).label == "red"
        client.teach(photo, "blue")
    for rules in ({}, {"cost": 0.01}, {"mean_cost": MEAN_COST}):
        assert len(wrong(answers(classifier, album / "own-fresh", **rules))) < 18  # Of 24 red ones.
        with kj.Client(classifier, **rules) as client:
            assert client.classify(photo).label == "blue"


def test_junk_does_not_pass_as_sure(classifier):
    glaring = np.full_like(BLACK, (255, 150, 0))
    with kj.Client(classifier, mean_cost=MEAN_COST) as client:
        result, hurried = client.classify(glaring), client.classify(glaring, deadline_ms=1e-3)
    assert hurried.top(1)[0]["probability"] > 0.99
    assert (hurried.unknown, hurried.sure) == (True, False)
    assert "second_pass" in result.stages_ms
    assert (result.unknown, result.sure) == (True, False)


def test_a_first_network_passes_on_what_it_cannot_see(classifier, tmp_path):
    for seed in range(2):
        for path in paint(tmp_path / str(seed), ["red"], 12, 7 + seed).glob("*/*"):
            pixels = np.array(Image.open(path))
            pixels[35:] = COLOURS["white"]  # The small network crops these rows away.
            Image.fromarray(pixels).save(path)
    classifier.teach(tmp_path / "0", label="striped")
    (tmp_path / "1" / "red").rename(tmp_path / "1" / "striped")
    paint(tmp_path / "1", ["red", "blue"], 12, 9)
    both = {}
    for path in sorted(tmp_path.glob("1/*/*")):  # One client would run out of budget.
        with kj.Client(classifier, mean_cost=MEAN_COST) as client:
            both[path] = client.classify(path)
    passed = [path.parent.name for path, x in both.items() if "second_pass" in x.stages_ms]
    assert (passed.count("red"), passed.count("striped")) == (12, 12)
    assert passed.count("blue") < 6
    assert len(wrong(both)) < len(wrong(answers(classifier, tmp_path / "1", cost=0.01)))


def test_a_later_network_takes_no_taught_photo_for_an_own_class(taught, album, caplog):
    taught.remove("colours")
    options = {"labels": ["red", "green", "blue"], "preprocessing": "unit"}
    taught.add(colour_network(), **options)
    with pytest.raises(ValueError, match="that cheap"):
        kj.Client(taught, cost=0.01)
    assert "--known PHOTOS" in caplog.text
    taught.add(colour_network(), **options, images=album / "taught")
    assert wrong(answers(taught, album / "fresh", cost=0.01)) == {}


def test_a_network_without_the_lessons_does_not_answer_under_a_deadline(taught, album):
    taught.remove("colours")
    taught.add(colour_network(), labels=["red", "green", "blue"], preprocessing="unit")
    results = answers(taught, album / "fresh", deadline_ms=1e-3)
    assert "colours" not in {x.plan.variant for x in results.values()}
    assert {x.label for path, x in results.items() if path.parent.name == "white"} == {"white"}


def test_known_photos_outlast_a_copy_over_the_folder(tuned, album, tmp_path):
    master = kj.Bundle(kj.export_bundle(tuned, tmp_path / "b", None)).write_device_copy(
        tmp_path / "m"
    )
    device = kj.Bundle(shutil.copytree(master, tmp_path / "device"))
    device.teach(album / "taught" / "white", label="white", known=album / "own-taught")
    before = device.info()["model"]
    shutil.copytree(master, device, dirs_exist_ok=True)
    with kj.Client(device) as client:
        result = client.classify(album / "fresh" / "white" / "00.png")
    assert (result.label, result.model) == ("white", before)


def test_the_server_gives_features_and_the_device_its_lessons(taught, originals, album):
    alone = answers(taught, album / "fresh")
    with ServerProcess(originals / "classifier", "--engine", "litert") as server:
        results = answers(taught, album / "fresh", server.url, point=1, codec="float32")
    assert sum(x.answered_by == "cloud" for x in results.values()) > 30
    for path, result in results.items():
        np.testing.assert_allclose(result.logits, alone[path].logits, atol=0.05)
        assert result.unknown is alone[path].unknown


def test_a_released_bundle_says_what_it_lacks_and_then_learns(album, tmp_path, caplog):
    bundle = kj.Bundle(shutil.copytree(RELEASED / "bundle", tmp_path / "released"))
    device, levels = bundle.write_device_copy(tmp_path / "device"), bundle.info()["levels"]
    result = next(iter(answers(bundle, album / "fresh").values()))
    assert (result.unknown, result.features) == (None, None)
    with pytest.raises(ValueError, match=r"keras-janus teach \S+released --known PHOTOS"):
        bundle.teach(album / "taught")
    with pytest.raises(ValueError, match="on the full bundle"):
        device.teach(known=album / "own-taught")
    bundle.teach(album / "taught" / "white", label="white", known=album / "own-taught")
    assert bundle.info()["levels"] == levels
    for rules in ({}, {"cost": 0.3}, {"mean_cost": 0.45}):
        results = answers(bundle, album / "fresh", **rules)
        assert {x.label for path, x in results.items() if path.parent.name == "white"} == {"white"}
    assert "`distill` it again" in caplog.text

    # The released file gives no features, so neither does its server.
    with ServerProcess(RELEASED / "bundle", "--engine", "litert") as server:
        results = answers(bundle, album / "fresh", server.url, point=0)
    assert {x.answered_by for x in results.values()} == {"edge"}
    assert "it gives no features" in caplog.text


def test_finetune_stores_what_teaching_needs(embedding_model, album, tmp_path):
    kj.finetune(embedding_model, album / "own-taught", minutes=1e-4).save(tmp_path / "own.keras")
    model = keras.saving.load_model(tmp_path / "own.keras")
    bundle = kj.Bundle(kj.export_bundle(model, tmp_path / "bundle", quantize=None))
    with kj.Client(bundle) as client:
        assert client.classify(np.full_like(BLACK, COLOURS["white"])).unknown
    for name in ("yellow", "white"):
        bundle.teach(album / "taught" / name, label=name)
    assert wrong(answers(bundle, album / "fresh")) == {}
