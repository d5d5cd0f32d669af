"""A bundle's device copy: no cloud weights, and this package as a wheel without TensorFlow."""

import base64
import hashlib
import io
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import keras_janus
from keras_janus.bundle.folder import Bundle, check_destination, commit, store
from keras_janus.core.files import staged, write_atomically

DEVICE_REQUIREMENTS = (
    "ai-edge-litert>=2.3",
    "beautifulsoup4>=4.13",
    "msgspec>=0.19",
    "ncompress>=1.0",
    "numpy>=2",
    "pillow>=11",
    "python-dateutil>=2.9",
    "rich>=13",
    "threadpoolctl>=3.5",
    "typer>=0.16",
    "wrapt>=1.16",
    "zstandard>=0.23",
)
_WHEELS = "keras_janus-*+device-*.whl"
_EXTRAS = {"heic": "pillow-heif>=1.0", "video": "av>=18"}
_INSTRUCTIONS = """\
# Device copy

On 64-bit Linux with Python 3.11 or newer, in a virtual environment, from this folder:

    pip install -r requirements.txt

Then:

    keras-janus classify . photo.jpg --server http://HOST:8000 --deadline-ms 200

For video add `pip install av`, and for HEIC photos `pip install pillow-heif`.
"""


def check_device_folder(bundle: Path, folder: Path) -> None:
    """Raises if a device copy of `bundle` cannot go in `folder` without harming what is there."""
    if folder.resolve() == bundle.resolve():
        raise ValueError(
            f"The device copy needs a folder of its own. Received the bundle: {folder}"
        )
    check_destination(folder)
    if any(folder.glob("cloud-*.keras")):
        raise ValueError(
            f"{folder} holds a full bundle, whose cloud weights a device copy would remove: "
            "choose another folder"
        )
    ours = any(folder.glob(_WHEELS))
    for name in ("README.md", "requirements.txt"):
        if (folder / name).exists() and not ours:
            raise ValueError(
                f"The device copy would overwrite {folder / name}: choose another folder"
            )


def write_device_copy(bundle: Bundle, folder: Path) -> None:
    """Writes or refreshes the copy. A copy already there stays usable throughout."""
    check_device_folder(bundle.folder, folder)
    files = {}
    for role in bundle.manifest.files.keys() - {"cloud"}:
        source = bundle.file(role)
        with staged(folder, source.suffix) as scratch:
            shutil.copyfile(source, scratch)
            files[role] = store(role, scratch)
    wheel = folder / f"keras_janus-{_version()}-py3-none-any.whl"
    write_atomically(wheel, _wheel())
    # pip reads `--find-links` relative to this file, so the command works from any folder. The
    # local version label cannot exist on an index, so no other package can stand in for this one.
    lines = ["--find-links .", f"keras-janus=={_version()}"]
    write_atomically(folder / "requirements.txt", "\n".join([*lines, ""]).encode())
    write_atomically(folder / "README.md", _INSTRUCTIONS.encode())
    commit(folder, replace(bundle.manifest, files=dict(sorted(files.items()))))
    for old in set(folder.glob(_WHEELS)) - {wheel}:
        old.unlink()


def _version() -> str:
    return f"{keras_janus.__version__}+device"


def _wheel() -> bytes:
    """Zips the installed package. An installed package has no `pyproject.toml` to build from."""
    root = Path(keras_janus.__file__).parent
    sources = [p for p in sorted(root.rglob("*")) if p.is_file() and "__pycache__" not in p.parts]
    files = {path.relative_to(root.parent).as_posix(): path.read_bytes() for path in sources}
    info = f"keras_janus-{_version()}.dist-info"
    metadata = ["Metadata-Version: 2.1", "Name: keras-janus", f"Version: {_version()}"]
    metadata += ["Requires-Python: >=3.11", *(f"Requires-Dist: {r}" for r in DEVICE_REQUIREMENTS)]
    for extra, requirement in _EXTRAS.items():
        metadata += [
            f"Provides-Extra: {extra}",
            f'Requires-Dist: {requirement}; extra == "{extra}"',
        ]
    texts = {
        "METADATA": metadata,
        "WHEEL": ["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": ["[console_scripts]", "keras-janus = keras_janus.cli.app:main"],
    }
    files |= {f"{info}/{name}": "\n".join([*lines, ""]).encode() for name, lines in texts.items()}
    record = [f"{name},sha256={_digest(data)},{len(data)}" for name, data in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
