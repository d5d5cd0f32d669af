import shutil

import pytest

from keras_janus.bundle.folder import Bundle
from keras_janus.datasets.image_lists import load_samples


@pytest.fixture
def load(tiny_bundle, photo, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a b.png", "é.png"):
        shutil.copy(photo, tmp_path / "in" / name)

    def load(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        samples = load_samples(tmp_path / "list.csv", Bundle.open(tiny_bundle).manifest, 99)
        return [(sample.name, sample.label) for sample in samples]

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "file,label\nin/a b.png,3\nin/é.png,0\n",
        "in/a b.png,3\nin/é.png,0",
        "file,label\n-,(number)\nin/a b.png,3\nin/é.png,0\n",
        "My images;\r\n\r\nLabel;File Name\r\n3,0;in\\a b.png\r\n;\r\n0;in\\é.png\r\n",
        "id\tpath\tclass\n1\tin/a b.png\tclass_3\n2\tin/é.png\tCLASS_0\n",
    ],
)
def test_spellings(load, text, encoding):
    assert load(text, encoding) == [("a b.png", 3), ("é.png", 0)]


def test_a_bad_image_is_named_and_skipped(load, caplog):
    assert load("file\nin/gone.png\nin/é.png\n") == [("é.png", None)]
    assert "gone.png" in caplog.text


def test_a_bad_label_names_its_line(load):
    with pytest.raises(ValueError, match=r"line 3.*0 to 6.*'7'"):
        load("file,label\nin/é.png,1\nin/é.png,7\n")
