"""Lessons and running clients, through updates and rollbacks."""

import io
import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.cloud.server import ServerProcess
from keras_janus.edge.updating import roll_back, update_device
from keras_janus.teaching.teacher import forget
from tests.updates.support import (
    COLOURS,
    NEW,
    OLD,
    THIRD,
    assert_answers_as,
    contents,
    device_files,
    file_of,
    picture,
    site,
    stored_pictures,
)
from tests.video.films import write


def teach(folder, *colours, shade=0):
    with kj.Client(folder, threads=1) as client:
        for colour in colours:
            client.teach(picture(colour, shade), colour)


def classes(folder):
    """In their order, after checking that each colour is told."""
    with kj.Client(folder, threads=1) as client:
        top = client.classify(picture("red")).top(10)
        labels = [x["label"] for x in sorted(top, key=lambda x: x["index"])]
        assert [client.classify(picture(x)).label for x in labels] == labels
    return labels


def colours_on_disk(folder):
    found = set()
    for jpeg in stored_pictures(folder):
        pixel = np.array(Image.open(io.BytesIO(jpeg)), int)[0, 0]
        found |= {k for k, x in COLOURS.items() if np.abs(pixel - x).max() < 20}
    return found


@pytest.fixture
def shop(embedders, tmp_path):
    (tmp_path / "shop").mkdir()
    update_device(tmp_path / "shop", embedders[0])
    return tmp_path / "shop"


def test_a_running_client_follows_with_its_lessons(shop, embedders, keras_models):
    def model_of(client, keras_model):
        result = client.classify(picture("green"))
        expected = keras_model(keras_model.preprocess(picture("green")))[0]
        np.testing.assert_allclose(result.features, expected, atol=1e-4)
        assert result.label == "green"
        return result.model

    teach(shop, "red", "green")
    with kj.Client(shop) as client:
        first = model_of(client, keras_models[0])
        assert update_device(shop, embedders[1])["model"] == model_of(client, keras_models[1])
        assert first != model_of(client, keras_models[1])
        assert roll_back(shop)["model"] == first == model_of(client, keras_models[0])


@pytest.mark.parametrize("options", [{}, {"skip_unchanged": True, "smooth_seconds": 100}])
def test_a_stream_moves_between_two_frames(device, options):
    stored = np.load(NEW.parent / "expected.npz")
    with kj.Client(device, runtime="litert") as client:
        results = client.stream([stored["picture"]] * 3, fps=10, **options)
        before = next(results), next(results)
        model = update_device(device, NEW)["model"]
        (after,) = results
    assert before[0].model == before[1].model != after.model == model
    np.testing.assert_allclose(np.diff(after.logits), np.diff(stored["logits"]), atol=1e-4)


def test_lessons_taught_since_survive_a_rollback_and_forgotten_ones_leave(shop, embedders):
    teach(shop, "red", "green", "blue")
    before = set(shop.glob("*/features-*"))
    update_device(shop, embedders[1])
    teach(shop, "white")
    assert before < set(shop.glob("*/features-*"))
    forget(shop, ["green"])
    assert colours_on_disk(shop) == {"red", "blue", "white"}
    assert not before & set(shop.glob("*/features-*"))
    roll_back(shop)
    assert classes(shop) == ["red", "blue", "white"]
    assert contents(shop).keys() == {"manifest.json", "lessons.sqlite", *device_files(shop)}


def test_the_sources_lessons_come_and_go_with_its_model(shop, embedders):
    teach(embedders[0], "red", "green")
    teach(embedders[1], "blue")
    teach(embedders[1], "green", shade=4)
    update_device(shop, embedders[0])
    teach(shop, "white")
    update_device(shop, embedders[1])
    assert classes(shop) == ["green", "white", "blue"]
    forget(shop, ["green"])
    assert update_device(shop, embedders[1])["changed"] is False
    roll_back(shop)
    assert classes(shop) == ["red", "white"]
    assert colours_on_disk(shop) == {"white"}


def test_a_model_that_cannot_use_the_lessons_never_answers(shop, tmp_path):
    teach(shop, "red", "green")
    with pytest.raises(ValueError, match=r"is refused.*cannot use.*--known PHOTOS"):
        update_device(shop, OLD)
    assert classes(shop) == ["red", "green"]
    shutil.copytree(kj.Bundle(OLD).write_device_copy(tmp_path / "other"), shop, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="does not answer without them"):
        kj.Client(shop)
    forget(shop, ["red", "green"])
    assert_answers_as(shop, OLD)


def test_an_update_takes_a_device_past_no_limit(shop, embedders, monkeypatch):
    teach(shop, "red", "green")
    teach(embedders[0], "blue")
    monkeypatch.setattr("keras_janus.bundle.lessons.MAX_LABELS", 2)
    for change in (
        kj.Bundle(embedders[0]).write_device_copy,
        partial(update_device, location=embedders[0]),
    ):
        with pytest.raises(ValueError, match="at most 2 labels"):
            change(shop)
    assert classes(shop) == ["red", "green"]


def test_a_served_folder_without_its_cache_is_refused(shop, embedders):
    teach(embedders[0], "red", "blue")
    shutil.rmtree(embedders[0] / "lessons-cache")
    with site(embedders[0]) as server, pytest.raises(ValueError, match="Publish its device copy"):
        update_device(shop, server.url)
    update_device(shop, embedders[0])
    assert classes(shop) == ["red", "blue"]


def test_a_backup_keeps_the_lessons_as_its_own(shop, embedders, tmp_path):
    teach(shop, "red", "green")
    kj.Bundle(shop).export(backup := tmp_path / "backup")
    teach(shop, "blue")
    forget(shop, ["green"])
    kj.Bundle(shop).export(backup)
    kj.Bundle(embedders[1]).write_device_copy(backup)
    assert classes(backup) == ["red", "blue"]
    assert colours_on_disk(backup) == {"red", "blue"}


def test_a_client_survives_files_that_are_overwritten_in_place(shop):
    teach(shop, "red", "green")
    with kj.Client(shop, threads=2) as client:
        results = client.classify_many([picture("red")] * 4)
        file_of(shop, "edge").write_bytes(b"")  # As `cp` does first.
        assert {x.label for x in (*results, client.classify(picture("red")))} == {"red"}


def test_a_lesson_is_taken_during_a_download(shop, embedders):
    teach(shop, "red")
    with site(embedders[1], lambda x: x.name.endswith(".tflite") and teach(shop, "blue")) as server:
        update_device(shop, server.url)
    assert classes(shop) == ["red", "blue"]


def test_a_client_follows_every_change(device, photos):
    with kj.Client(device) as client:
        models = [client.classify(picture("red")).model]
        for change in (
            lambda: kj.Bundle(device).calibrate(photos, max_images=4),
            lambda: kj.Bundle(THIRD).write_device_copy(device),
            lambda: kj.Bundle(NEW).export(device, replace=True),
        ):
            change()
            models.append(client.classify(picture("red")).model)
            assert models[-1] == kj.Bundle(device).info()["model"]
    assert len(set(models)) == 4


def test_a_client_follows_a_folder_that_was_made_anew(device):
    with kj.Client(device, runtime="litert") as client:
        shutil.rmtree(device)
        device.mkdir()
        first = client.classify(picture("red")).model
        assert update_device(device, NEW)["model"] == client.classify(picture("red")).model != first


def test_a_client_keeps_its_model_until_it_can_run_the_new_one(device, caplog):
    with kj.Client(device, runtime="litert") as client:
        first, new = client.classify(picture("red")).model, update_device(device, NEW)["model"]
        file_of(device, "edge").write_text("half")
        assert [client.classify(picture("red")).model for _ in range(2)] == [first] * 2
        assert caplog.text.count("goes on answering") == 1
        update_device(device, NEW)
        assert client.classify(picture("red")).model == new


def test_a_rolled_back_device_answers_alone(device, cli, tmp_path, caplog):
    update_device(device, NEW)
    options = {"point": 1, "runtime": "litert"}
    with ServerProcess(NEW, "--engine", "litert") as server:
        with kj.Client(device, server.url, **options) as client:
            assert client.classify(picture("red")).answered_by == "cloud"
            model = roll_back(device)["model"]
            result = client.classify(picture("red"))
        assert (result.answered_by, result.model) == ("edge", model)
        assert "serves another model" in caplog.text
        with pytest.raises(ValueError, match="serves another model"):
            kj.Client(device, server.url)
        write(tmp_path / "film.mp4", 2)
        done = cli("watch", device, tmp_path / "film.mp4", "--server", server.url, "--json")
        assert "Warning" in done.stderr
        assert "serves another model" in done.stderr
        assert model in done.stdout
        with kj.Client(device, server.url, allow_other_model=True, **options) as client:
            assert client.classify(picture("red")).answered_by == "edge"
            update_device(device, NEW, force=True)
            assert client.classify(picture("red")).answered_by == "cloud"
