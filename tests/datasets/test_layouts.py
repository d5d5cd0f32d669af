"""Data sets as people and their tools lay them out."""

import json
import subprocess
import sys

import pytest

from keras_janus.datasets.data_set import check_labelled, read_data_set
from keras_janus.training.planning import divide, read_labelled


def read(source, **options):
    return [(x.label, x.split) for x in read_data_set(source, **options).photos]


def in_folders(lay_out, folders):
    return lay_out([f"{folder}/1.png" for folder in folders])


# Each folder, with the class and the split of its photos.
FOLDERS = {
    "splits above": "train/a=a,train train/b=b,train valid/a=a,val test/b=b,test",
    "in a wrapper": "v2/Training/a=a,train v2/Training/b=b,train v2/Testing/a=a,test",
    "unpacked": "seg_train/seg_train/a=a,train seg_train/seg_train/b=b,train "
    "seg_test/seg_test/a=a,test seg_pred/seg_pred=,other",
    "flat test": "train/a=a,train train/b=b,train test=,test",
    "beside splits": "train_set/a=a,train train_set/b=b,train test_set/a=a,test old/a=,other",
    "splits below": "a/train=a,train a/test=a,test b/train=b,train b/test=b,test c=c,train",
    "only test below": "a=a,train a/test=a,test b=b,train b/test=b,test",
    "test beside classes": "a=a,train b=b,train test/a=a,test test/b=b,test",
    "one split": "train/a=a, train/b=b,",
    "a class called train": "bus=bus, car=car, train=train,",
    "one of two called train": "car=car, train=train,",
    "trains in splits": "train/train=train,train train/car=car,train test/train=train,test",
    "kinds of train": "car/van=van, car/cab=cab, train/steam=steam, train/diesel=diesel,",
    "trains and tubes": "bullet_train=bullet_train, test_tube=test_tube, cat=cat,",
    "images": "a/images=a, b/images=b, c/JPEGImages=c, d=d,",
    "images in splits": "train/a/images=a,train train/b/images=b,train test/images=,test",
    "splits in images": "a/images/train=a,train b/images/train=b,train a/images/val=a,val",
    "the same subfolder": "a/cropped=a, b/cropped=b,",
    "images in batches": "a/day1/images=a, a/day2/images=a, b/day1/images=b,",
    "batches in images": "a/images/day1=a, a/images/day2=a, b/images/day1=b,",
    "a class called photos": "photos=photos, drawings=drawings,",
    "batches": "a/batch1=a, a/batch2=a, b/batch1=b, b/2024-03-01=b, c/monday/cam_2=c,",
    "numbered parts": "a/a_1=a, a/a_2=a, b/b1=b,",
    "batches above": "day1/a=a, day1/b=b, day2/a=a, day2/b=b, day3/a=a,",
    "filed otherwise in a split": "train/x/y/a=a,train train/x/b=b,train test/x/a=a,test",
    "years as classes": "coins/1999=1999, coins/2005=2005,",
    "nested": "fruit/apple/gala=gala, fruit/lime=lime, greens/onion/red=red,",
}


@pytest.mark.parametrize("case", FOLDERS)
def test_folders(case, lay_out):
    wanted = dict(item.split("=") for item in FOLDERS[case].split())
    data = read_data_set(in_folders(lay_out, wanted))
    found = {x.name.removesuffix("/1.png"): f"{x.label or ''},{x.split or ''}" for x in data.photos}
    assert (found, data.ambiguity) == (wanted, None)


def test_masks_beside_images_are_left_out(lay_out, caplog):
    root = in_folders(lay_out, ["a/images", "a/masks", "mask/images", "mask/masks"])
    assert read(root) == [("a", None), ("mask", None)]
    assert "a/masks" in caplog.text


@pytest.mark.parametrize(
    ("folders", "cause", "outer", "inner"),
    [
        ("a a/more b", "a/more is inside a folder that has photos", "a b", "a b more"),
        ("in/a in/b out/a out/b", "Either level .* in/a and out/a", "in out", "a b"),
        ("a b c train test", "classes or splits", "a b c test train", "a b c test train"),
    ],
)
def test_a_layout_with_two_readings_is_refused_until_the_flag_chooses(
    folders, cause, outer, inner, lay_out
):
    root = in_folders(lay_out, folders.split())
    with pytest.raises(ValueError, match=f"{cause}.*--label-column"):
        read_labelled(root)
    assert read_labelled(root, label_column="1").classes == outer.split()
    assert read_labelled(root, label_column="innermost").classes == inner.split()


def test_an_ambiguous_level_is_refused_until_it_is_named(lay_out):
    root = in_folders(lay_out, [f"{x}/{side}" for x in "abc" for side in ("front", "back")])
    with pytest.raises(ValueError, match=r"Either level.*a/back and b/back.*--label-column"):
        read_labelled(root)
    assert read_labelled(root, label_column="1").classes == ["a", "b", "c"]
    assert read_labelled(root, label_column="2").classes == ["back", "front"]


def edge_impulse(*files):
    rows = [
        {"path": path, "category": split, "label": {"type": "label", "label": label}}
        for path, split, label in files
    ]
    return json.dumps({"version": 1, "files": rows}, indent=1)


@pytest.mark.parametrize(
    "texts",
    [
        {
            "train/_classes.csv": "filename, a, b\n1.png, 1, 0\n2.png, 0, 1\n",
            "test/_classes.csv": "filename, a, b\n1.png, 0, 1\n",
        },
        {
            "train/metadata.csv": "file_name,label\n1.png,a\n2.png,b\n",
            "test/metadata.jsonl": '{"file_name": "1.png", "label": "b"}\n',
        },
        {"metadata.csv": "file_name,label\ntrain/1.png,a\ntrain/2.png,b\ntest/1.png,b"},
        {
            "train/info.labels": edge_impulse(
                ("1.png", "training", "a"), ("2.png", "training", "b")
            ),
            "test/info.labels": edge_impulse(("1.png", "testing", "b")),
        },
    ],
)
def test_exports_with_their_lists(texts, lay_out, caplog):
    root = lay_out("train/1.png train/2.png test/1.png", texts)
    assert read(root) == [("b", "test"), ("a", "train"), ("b", "train")]
    assert read(root, label_column="none") == [(None, "test"), (None, "train"), (None, "train")]
    assert not caplog.text


def test_tiny_imagenets_validation_list(lay_out):
    texts = {"val/val_annotations.txt": "1.png\tb\t0\t5\t9\t9\n"}
    root = lay_out("train/a/images/1.png train/b/images/1.png val/images/1.png", texts)
    assert read(root) == [("a", "train"), ("b", "train"), ("b", "val")]


@pytest.mark.parametrize(
    "text",
    ["file_name,text\na/1.png,A dog\nb/1.png,A cat", "file,label\na/1.png,0\nb/1.png,1", "x,y"],
)
def test_class_folders_outrank_a_list_that_adds_nothing(text, lay_out):
    assert read(lay_out("a/1.png b/1.png", {"metadata.csv": text})) == [("a", None), ("b", None)]


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split\n1.png,a,train\n2.png,b,Validation\n3.png,a,train",
        "Set;File;Class\nTRAIN;1.png;a\nDEV;2.png;b\nTRAIN;3.png;a",
        "file,category,species\n1.png,training,a\n2.png,val,b\n3.png,training,a",
        "TRAIN,1.png,a\nVALIDATION,2.png,b\nTRAIN,3.png,a",
        "name,label,is_valid\n1.png,a,False\n2.png,b,True\n3.png,a,False",
        "file,label,split\n1.png,a,\n2.png,b,val\n3.png,a,",
        "file,a,b,split\n1.png,1.0,0.0,train\n2.png,0.0,1.0,val\n3.png,1.0,0.0,train",
        "file,label\ntrain/1.png,a\nval/2.png,b\ntrain/3.png,a",
        edge_impulse(("1.png", "training", "a"), ("2.png", "val", "b"), ("3.png", "training", "a")),
    ],
)
def test_a_lists_splits(text, lay_out):
    root = lay_out("1.png 2.png 3.png train/1.png val/2.png train/3.png", {"all.csv": text})
    assert read(root / "all.csv") == [("a", "train"), ("b", "val"), ("a", "train")]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("file,decoy,target\n1.png,1,0\n2.png,0,1", ["decoy", "target"]),
        ("file,label,blurred\n1.png,1,0\n2.png,0,1", ["1", "0"]),
        ("file,target,blurred\n1.png,1,1\n2.png,0,1", ["1", "0"]),
        ("file,class,a,b\n1.png,x,1,0\n2.png,y,0,1", ["x", "y"]),
        ("file,label\n1.png,train\n2.png,test", ["train", "test"]),
        ("file,label,set\n1.png,a,train set\n2.png,b,tea set", ["a", "b"]),
        ('# Parts\n{"file": "1.png", "label": "a"}\n{"file": "2.png"}', ["a", None]),
        ("1.png,train\n2.png,car", ["train", "car"]),
        (
            '{"file_name": "1.png", "label": 0}\n\n{"label": null, "file_name": "2.png"}',
            ["0", None],
        ),
        ('[{"image": "1.png", "choice": "a"}, {"image": "2.png", "choice": "b"}]', ["a", "b"]),
    ],
)
def test_a_lists_labels(text, labels, lay_out):
    root = lay_out("1.png 2.png", {"list": text})
    assert read(root / "list") == [(label, None) for label in labels]


@pytest.mark.parametrize(
    "start",
    [
        "/data/up/3/",
        "/data/local-files/?d=up/3/",
        "C:\\Users\\x\\up\\3\\",
        "s3://bucket/",
        "/gone/",
    ],
)
def test_paths_from_elsewhere_are_found_by_their_ends(start, lay_out):
    text = f"image,choice\n{start}a%20b.png,x\n{start}c.png,y"
    root = lay_out(["up/3/a b.png", "up/3/c.png"], {"list.csv": text})
    paths = [x.path for x in read_data_set(root / "list.csv").photos]
    assert paths == [root / "up/3/a b.png", root / "up/3/c.png"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("set.zip", "PK", "archive. Unpack it"),
        ("coco.json", '{"images": [{"file_name": "1.png"}]}', "is JSON.*as CSV"),
        ("cut.jsonl", '{"file": "1.png"}\n{"file": "2', "is JSON, but damaged.*line 2"),
        ("twins.csv", "/x/cat/1.png,cat\n/x/dog/1.png,dog", "no row names an image file"),
    ],
)
def test_refusals(name, text, cause, lay_out):
    with pytest.raises(ValueError, match=cause):
        read_data_set(lay_out("1.png", {name: text}) / name)


def test_splits_by_number_are_not_passed_over_in_silence(lay_out, caplog):
    root = lay_out("1.png 2.png", {"all.csv": "file,label,split\n1.png,a,0\n2.png,b,1"})
    assert read(root / "all.csv") == [("a", None), ("b", None)]
    assert "The column 3 'split' has '0'" in caplog.text


def test_a_name_is_one_class_in_either_unicode_form(lay_out):
    root = in_folders(lay_out, ["x/caf\xe9", "x/cafe\u0301", "x/the\u0301", "y/Th\xe9"])
    data = read_labelled(root / "x", root / "y")
    assert data.classes == ["caf\xe9", "th\xe9"]
    assert [x.label for x in divide(data).held_out] == ["th\xe9"]


@pytest.mark.parametrize("rows", ["1.png,a\n1.png,b", "1.png,a;b"])
def test_a_photo_with_two_labels_is_named(rows, lay_out, caplog):
    text = f"file,label\n{rows}\n2.png,a\n3.png,a\n4.png,b\n5.png,b"
    root = lay_out("1.png 2.png 3.png 4.png 5.png", {"tags.csv": text})
    assert "1.png" not in [x.name for x in divide(read_labelled(root / "tags.csv")).held_out]
    assert "more than one label" in caplog.text


def test_a_large_validation_split_is_sampled_evenly(lay_out, monkeypatch):
    monkeypatch.setattr("keras_janus.training.planning._MOST_MEASURED", 4)
    root = lay_out([f"{s}/{x}/{n}.png" for s in ("train", "val") for x in "ab" for n in range(5)])
    examples = divide(read_labelled(root))
    assert sorted(x.label for x in examples.held_out) == ["a", "a", "b", "b"]
    assert len(examples.record.held_out) == 10


def test_a_device_can_read_a_set(lay_out):
    code = (
        "import sys; sys.modules.update(keras=None, tensorflow=None, matplotlib=None)\n"
        "from keras_janus.datasets.data_set import check_labelled, read_data_set\n"
        "print(len(read_data_set(sys.argv[1]).select('training').held_out))"
    )
    root = lay_out("a/1.png a/2.png b/1.png b/2.png")
    assert subprocess.check_output([sys.executable, "-c", code, root], text=True) == "2\n"


@pytest.mark.parametrize("classes", [["bolt"], ["bolt", "nut"], ["bolt", "test", "empty"]])
def test_loose_photos_beside_class_folders_have_no_label(tmp_path, classes):
    for name in ["1.jpg", "2.jpg", *(f"{label}/3.jpg" for label in classes)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    data = read_data_set(tmp_path)
    check_labelled(data)
    assert [(x.label, x.split) for x in data.photos] == [
        (label, None) for label in [None, None, *sorted(classes)]
    ]
