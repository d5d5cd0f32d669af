import os

import pytest
from PIL import Image

from keras_janus.media.folders import find_inputs, is_list
from keras_janus.media.images import ImageError, load_image


def found(folder):
    return [path.relative_to(folder).as_posix() for path in find_inputs(folder)]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_links_are_followed_and_no_folder_is_entered_twice(tmp_path):
    touch(tmp_path, "photos/cat/1.jpg", "photos/.store/2.jpg", "disk/3.jpg", "beside.jpg")
    links = {
        "photos/a shortcut": "photos/cat",
        "photos/cat/loop": "photos",
        "photos/dog": "disk",
        "photos/dog again": "disk",
        "photos/fox": "photos/.store",
        "photos/up": ".",
        "disk/self": "disk",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert found(tmp_path / "photos") == ["cat/1.jpg", "dog/3.jpg", "fox/2.jpg"]


def test_thumbnails_and_deleted_files_are_passed_over(tmp_path):
    touch(
        tmp_path, "1.jpg", "@eaDir/1.jpg/SYNOFILE_THUMB_M.jpg", "__MACOSX/1.jpg", "#recycle/2.jpg"
    )
    os.mkfifo(tmp_path / "pipe.jpg")
    assert found(tmp_path) == ["1.jpg"]


def test_what_cannot_be_read_is_reported(tmp_path, monkeypatch, caplog):
    touch(tmp_path, "locked/1.jpg", "open/2.jpg")
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    (tmp_path / "knot").symlink_to(tmp_path / "knot")
    (tmp_path / "lost.jpg").symlink_to(tmp_path / "nowhere")
    scan = os.scandir

    def guarded(path):  # File modes do not stop the superuser, as whom tests often run.
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert found(tmp_path) == ["lost.jpg", "open/2.jpg"]
    for report in ("locked: Permission denied", "unmounted: No such file", "knot: Too many"):
        assert report in caplog.text


def test_raw_and_jpeg_xl_files_are_counted_or_listed_and_refused_by_kind(tmp_path, caplog):
    picture = Image.new("RGB", (8, 8), "red")
    picture.save(tmp_path / "a.NEF", "TIFF")  # As its thumbnail, which Pillow would read.
    (tmp_path / "b.cr3").write_bytes(b"\0\0\0\x18ftypcrx ")
    (tmp_path / "c.jxl").write_bytes(b"\xff\x0a\x00")
    picture.save(tmp_path / "d.dng", "JPEG")  # Converted, and not renamed.

    listed = [path.name for path in find_inputs(tmp_path, unreadable=True)]
    assert listed == ["a.NEF", "b.cr3", "c.jxl", "d.dng"]
    assert not list(find_inputs(tmp_path, videos=True))
    assert not caplog.messages
    assert found(tmp_path) == ["d.dng"]
    (line,) = caplog.messages
    assert line.startswith("Skipped 3 camera RAW or JPEG XL files")
    for name, kind in {"a.NEF": "camera RAW", "b.cr3": "camera RAW", "c.jxl": "JPEG XL"}.items():
        assert not is_list(tmp_path / name, alone=True)
        with pytest.raises(ImageError, match=f"{name}: it is .*{kind}.*Convert"):
            load_image(tmp_path / name)
    assert load_image(tmp_path / "d.dng").size == (8, 8)
