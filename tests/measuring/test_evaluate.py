import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from bs4 import BeautifulSoup
from scipy.special import softmax
from scipy.stats import binomtest

import keras_janus as kj
from keras_janus.bundle.writing import updating
from tests.cli.support import invoke

NAMES = ["=1+1.png", "<b>a&b.png", 'é, "quoted".png', *(f"{n}.png" for n in range(9, 0, -1))]


def evaluate(*arguments):
    arguments = ["evaluate", *map(str, arguments), "--threads", "1"]
    return invoke(arguments, catch_exceptions=False).stdout


@pytest.fixture
def listed(tiny_model, photos, tmp_path):
    """A list with 8 right labels, 3 third-best ones, one missing, and a file that is no image."""
    files = [
        shutil.copy(x, tmp_path / n) for x, n in zip(sorted(photos.iterdir()), NAMES, strict=True)
    ]
    ranked = np.argsort(-np.asarray(tiny_model(tiny_model.preprocessing.batch(files))))
    labels = [*ranked[:3, 2].tolist(), *ranked[3:11, 0].tolist(), None]
    (tmp_path / "bad.png").write_text("no image")
    with (tmp_path / "list.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [("file", "label"), ("bad.png", 0), *zip(NAMES, labels, strict=True)]
        )
    return tmp_path / "list.csv", files, labels


def test_figures_and_predictions_match_keras(tiny_bundle, tiny_model, listed, tmp_path, caplog):
    (images, files, labels), out = listed, tmp_path / "new" / "answers.csv"
    lines = evaluate(
        tiny_bundle, "--images", images, "--cost", 1, "--cost", 0.3, "--json", "--predictions", out
    )
    whole, cheap = map(json.loads, lines.splitlines())
    batch = tiny_model.preprocessing.batch(files)
    expected = [softmax(np.asarray(kj.prune(tiny_model, cost=c)(batch)), axis=1) for c in (1, 0.3)]

    assert "bad.png" in caplog.text
    assert (whole["images"], whole["labelled"], whole["cost"]) == (12, 11, 1)
    assert (whole["agreement"], whole["top1"], whole["top5"]) == (1, 8 / 11, 1)
    assert whole["agreement_interval"] == [1, 1]
    wilson = binomtest(8, 11).proportion_ci(method="wilson")
    assert whole["top1_interval"] == pytest.approx(wilson, abs=1e-4)
    assert cheap["agreement"] == (expected[0].argmax(1) == expected[1].argmax(1)).mean()
    assert cheap["cost"] <= 0.3
    assert cheap["ms"] > 0
    rows = list(csv.DictReader(out.read_text("utf-8").splitlines()))
    for own, figures, scores in zip((rows[::2], rows[1::2]), (whole, cheap), expected, strict=True):
        assert [row["file"] for row in own] == ["'=1+1.png", *NAMES[1:]]
        assert [row["true_index"] for row in own] == [*map(str, labels[:-1]), ""]
        assert {float(row["cost"]) for row in own} == {figures["cost"]}
        assert [int(row["index"]) for row in own] == scores.argmax(1).tolist()
        assert [row["label"] for row in own] == [tiny_model.labels[i] for i in scores.argmax(1)]
        assert [float(row["probability"]) for row in own] == pytest.approx(scores.max(1), abs=1e-3)


def test_the_page_shows_the_mistakes_and_keeps_names_as_text(bundle, listed, tmp_path):
    names = tuple(f"@<script>{index}" for index in range(7))
    with updating(bundle) as (writer, manifest):
        writer.commit(replace(manifest, labels=names))
    report, answers = tmp_path / "report.html", tmp_path / "answers.csv"
    table = evaluate(
        bundle.folder, "--images", listed[0], "--report", report, "--predictions", answers
    )
    page = BeautifulSoup(report.read_bytes(), "html.parser")
    assert "72.7% (43.4 to 90.3)" in table
    assert "72.7% (43.4 to 90.3)" in page.text
    assert {x.small.text for x in page("figure")} == set(NAMES[:3])
    assert not page("script")
    assert all(image["src"].startswith("data:") for image in page("img"))
    classes, confusions = (
        [[c.text for c in row("td")] for row in x("tr")[1:]] for x in page("table")[1:]
    )
    assert {row[0] for row in classes} == {names[label] for label in listed[2][:-1]}
    assert np.sum([list(map(int, row[2].split(" of "))) for row in classes], 0).tolist() == [8, 11]
    assert sum(int(row[2]) for row in confusions) == 3
    assert ",'@<script>" in answers.read_text("utf-8")


def test_an_embedding_model_is_measured_by_cosine(embedder, photos, tmp_path):
    (model, folder), report = embedder, tmp_path / "report.html"
    row = json.loads(
        evaluate(folder, "--images", photos, "--cost", 0.5, "--json", "--report", report)
    )
    batch = model.preprocessing.batch(sorted(photos.iterdir()))
    a, b = np.asarray(model(batch)), np.asarray(kj.prune(model, cost=0.5)(batch))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert 1 - row["agreement"] == pytest.approx(1 - cosines.mean(), rel=0.05)
    assert (row["measure"], row["top1"], row["top5"]) == ("cosine", None, None)
    assert "Cosine" in report.read_text("utf-8")
    with pytest.raises(ValueError, match="embedding model"):
        evaluate(folder, "--images", photos, "--predictions", tmp_path / "answers.csv")


@pytest.mark.parametrize("flag", ["--predictions", "--report"])
def test_no_input_is_overwritten(bundle, listed, tmp_path, flag):
    images, files, _ = listed
    for path in (images, files[0], bundle.folder / "manifest.json"):
        with pytest.raises(ValueError, match="would overwrite"):
            evaluate(bundle.folder, "--images", images, flag, path)
    both = ["--predictions", tmp_path / "out", "--report", tmp_path / "out"]
    with pytest.raises(ValueError, match="a file each"):
        evaluate(bundle.folder, "--images", images, *both)
