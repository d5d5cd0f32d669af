import shutil
from pathlib import Path

import pytest

from keras_janus.bundle.folder import BundleFolder
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.samples import class_indices, list_images, load_samples

NAMES = ["tench, Tinca tinca", "great white shark", "cardigan", "Cardigan, corgi", "crane", "crane"]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.fixture
def listed(tmp_path):
    touch(tmp_path, "in/a b.png", "in/é.png")

    def listed(text, encoding="utf-8", name="list.csv", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        entries = list_images(tmp_path / name, **options)
        return [(entry.path.relative_to(tmp_path).as_posix(), entry.label) for entry in entries]

    return listed


def classes(labels, names=NAMES, in_folders=False):
    lines = [None if in_folders else line for line in range(1, len(labels) + 1)]
    entries = [Entry(Path(), "", *pair) for pair in zip(labels, lines, strict=True)]
    return class_indices(entries, names, len(names))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "file,label\nin/a b.png,3\nin/é.png,0\n",
        "in/a b.png,3\nin/é.png,0",
        "3\tin/a b.png\n0\tin/é.png",
        "Labels\nClasses,7\nin/a b.png,3\nin/é.png,0\n",
        "in/a b.png 3\nin/é.png 0\n",
        "file,label\n-,(number)\nin/a b.png,3\nin/é.png,0\nTotal,2\n",
        "My images;\r\n\r\nLabel;File Name\r\n3;in\\a b.png\r\n;\r\n0;in\\é.png\r\n",
        "id\tpath\tclass\n1\tin/a b.png\t3\n2\tin/é.png\t0\n",
        "#,file,label\n1,in/a b.png,3\n# 2,in/old.png,1\n3,in/é.png,0\n",
        "#,file,label,note\n1,in/a b.png,3\n2,in/é.png,0\n",
        "# file,fold,label\nin/a b.png,1,3\nin/é.png,1,0\n",
        "sep=;\nDatei;Klasse\nIN/A B.PNG;3\nin/é.png;0\n",
        "Class labels,March\nid,breed\na b,3\né,0\n",
        "mask,image_id,y_pred,y_true\nm.png,a b.png,1,3\nm.png,é.png,1,0\n",
        "image,category,class_id,class_name\nin/a b.png,x,3,cat\nin/é.png,x,0,dog\n",
        'file,label,note\nin/a b.png,3,"two\nlines; ""quoted"""\nin/é.png,0,5" wide\n',
    ],
)
def test_spellings(listed, text, encoding):
    assert listed(text, encoding) == [("in/a b.png", "3"), ("in/é.png", "0")]


def test_spaces_in_names_and_labels(listed):
    assert listed("in/a b.png\nin/e\u0301.png\n") == [("in/a b.png", None), ("in/é.png", None)]
    assert listed("in/a b.png tench, Tinca tinca\n") == [("in/a b.png", "tench, Tinca tinca")]


def test_a_first_row_that_mentions_a_class_is_no_header(listed):
    rows = listed("in/é,class_2\nin/a b,class_0\n")
    assert rows == [("in/é.png", "class_2"), ("in/a b.png", "class_0")]


def test_row_numbers_are_no_labels_unless_the_flag_says_so(listed):
    rows = "0,in/é.png\n1,in/é.png\n2,in/é.png\n"
    assert listed(",0\n" + rows) == [("in/é.png", None)] * 3
    assert [label for _, label in listed(rows, label_column="1")] == ["0", "1", "2"]
    with pytest.raises(ValueError, match=r"counts the rows.*--label-column 1"):
        listed(rows)


def test_an_entry_keeps_the_name_as_written(listed, tmp_path):
    listed("file,label\n\nin\\é,NA\n")
    assert list_images(tmp_path / "list.csv") == [Entry(tmp_path / "in/é.png", "in\\é", None, 3)]


def test_a_lists_name_picks_among_folders_with_the_same_files(listed, tmp_path):
    touch(tmp_path, "train_images/1.jpg", "test_images/1.jpg")
    assert listed("id,label\n1,0\n", name="train.csv") == [("train_images/1.jpg", "0")]
    with pytest.raises(ValueError, match=r"both .*test_images and .*train_images"):
        listed("id,label\n1,0\n")


def test_options_name_the_columns(listed, caplog):
    text = "left,right,mine,yours\nin/a b.png,in/é.png,1,2\n"
    assert listed(text, file_column="Right", label_column="4") == [("in/é.png", "2")]
    assert listed(text, file_column="1", label_column="none") == [("in/a b.png", None)]
    assert not caplog.text
    with pytest.raises(ValueError, match=r"3 'mine'.*--label-column none"):
        listed(text, file_column="1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "no row names an image file"),
        ("file,label\n", "no row names an image file"),
        ("file\ngone.png\n", "exists, such as 'gone.png'"),
        ("in/a b.png,in/é.png\n", "--file-column"),
        ("file,label_a,label_b\nin/é.png,1,1\nin/é.png,1,2\n", "--label-column"),
        ('file,label\nin/é.png,"cat\nin/é.png,dog\n', "line 2 has an unclosed quote"),
        ("id,label\nin/twin,1\n", "'twin.jpg' or 'twin.png'"),
    ],
)
def test_errors(listed, tmp_path, text, cause):
    touch(tmp_path, "in/twin.jpg", "in/twin.png")
    with pytest.raises(ValueError, match=rf"list\.csv.*{cause}"):
        listed(text)


def test_labels_are_names_synonyms_or_numbers(caplog):
    labels = [
        "Tinca tinca",
        "Great_White_Shark",
        "cardigan",
        "n02113186-corgi",
        "4",
        "5,0",
        "?",
        None,
    ]
    assert classes(labels) == [0, 1, 2, 3, 4, 5, None, None]
    assert not caplog.text


@pytest.mark.parametrize(
    ("labels", "names", "cause"),
    [
        (["1", "9"], NAMES, r"line 2.*0 to 5.*'9'$"),
        (["1", "6"], NAMES, "count from 1"),
        (["crane"], NAMES, r"more than one class: \[4, 5\]"),
        (["n01440764"], NAMES, "WordNet"),
        (["0", "3"], ["1", "2", "3"], "mixes names with indices"),
    ],
)
def test_a_label_that_is_not_one_class_is_refused(labels, names, cause):
    with pytest.raises(ValueError, match=cause):
        classes(labels, names)


@pytest.mark.parametrize(
    ("folders", "expected", "warning"),
    [
        (["2019", "Holiday"], [None, None], "2 of 2 subfolders"),
        (["tench", "corgi", "misc"], [0, 3, None], "their images count as unlabelled: 'misc'"),
    ],
)
def test_folders_that_are_not_classes_say_so(folders, expected, warning, caplog):
    assert classes(folders, in_folders=True) == expected
    assert warning in caplog.text


def test_one_class_among_albums_is_refused():
    with pytest.raises(
        ValueError, match=r"'tench' may be a label or an album.*--label-column none"
    ):
        classes(["tench", "Holiday", "Wedding"], in_folders=True)


@pytest.mark.parametrize(
    "data",
    [
        "in/é.png,猫\n".encode("utf-16-le"),
        b"file,label\r\n" + "in/é.png,cat\r\n".encode("utf-16-le"),  # PowerShell's `>>`.
    ],
)
def test_text_that_does_not_say_its_encoding_is_refused(tmp_path, data):
    (tmp_path / "list.csv").write_bytes(data)
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        list_images(tmp_path / "list.csv")


def test_the_innermost_folder_is_the_class(tmp_path):
    touch(tmp_path, "top.jpg", "fruit/apple/1.jpg", "fruit/2.jpg")
    found = [(entry.name, entry.label) for entry in list_images(tmp_path)]
    assert found == [("top.jpg", None), ("fruit/2.jpg", "fruit"), ("fruit/apple/1.jpg", "apple")]
    assert not any(entry.label for entry in list_images(tmp_path, label_column="none"))


def test_samples_are_spread_and_a_bad_image_is_skipped(tiny_bundle, photo, tmp_path, caplog):
    shutil.copy(photo, tmp_path / "a.png")
    rows = ["a.png,CLASS_1", "a.png,2", "gone.png,3", "a.png,4", "a.png,5"]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    manifest = BundleFolder.open(tiny_bundle).manifest
    samples = load_samples(tmp_path / "list.csv", manifest, 3)
    assert [(sample.name, sample.label) for sample in samples] == [("a.png", 1), ("a.png", 5)]
    assert samples[0].shot.pixels(manifest.model).shape == manifest.image_shape
    assert "gone.png" in caplog.text


@pytest.mark.parametrize("end", ["\n", "  \r\n"])
def test_bare_paths_may_hold_commas(listed, tmp_path, end):
    names = ["in/é.png", "Paris, May/1.png", 'in/"a";b.png', "Paris, May/gone.png"]
    touch(tmp_path, *names[:3])
    assert listed(end.join(names)) == [(name, None) for name in names]


PREDICTIONS = """"file","cost","true_index","index","label","probability","variant","unknown"
in/a b.png,1.0,4,3,cat,0.9,,{no}
in/é.png,1.0,5,0,dog,0.4,,{yes}
"""


@pytest.mark.parametrize(("no", "yes"), [("False", "True"), ("", "TRUE"), ("FALSCH", "WAHR")])
@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (None, ["cat", None]),
        ("label", ["cat", None]),
        ("4", ["3", None]),
        ("true_index", ["4", "5"]),
    ],
)
def test_a_prediction_that_is_marked_unknown_is_no_label(listed, caplog, no, yes, column, labels):
    rows = listed(PREDICTIONS.format(no=no, yes=yes), label_column=column)
    assert [label for _, label in rows] == labels
    assert ("1 rows are marked unknown, such as line 3" in caplog.text) == (None in labels)


def test_unknown_in_json_predictions_and_as_a_class(listed):
    row = '{"file": "in/é.png", "label": "cat", "unknown": %s}\n'
    assert [x for _, x in listed(row % "true" + row % "false" + row % "null")] == [
        None,
        "cat",
        "cat",
    ]
    one_hot = "file,cat,unknown\nin/é.png,1,0\nin/a b.png,0,1\n"
    assert [label for _, label in listed(one_hot)] == ["cat", "unknown"]
