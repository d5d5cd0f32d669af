import os

from keras_janus.media.folders import find_inputs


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
