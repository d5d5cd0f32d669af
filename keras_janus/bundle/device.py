"""What a device copy has beside the model: this package, as a wheel without TensorFlow."""

import re
import tempfile
from pathlib import Path

import keras_janus
from keras_janus.bundle.writing import Writer, check_destination

DEVICE_REQUIREMENTS = (
    "ai-edge-litert>=2.3",
    "beautifulsoup4>=4.13.1",
    "cyclopts>=5.10",
    "filelock>=3.30",
    "lazy-loader>=0.4",
    "msgspec>=0.21",
    "ncompress>=1.0",
    "numpy>=2",
    "pillow>=11.3",
    "platformdirs>=4",
    "prometheus-client>=0.21",
    "rich>=13",
    "threadpoolctl>=3.8",
    "tqdm>=4.66",
    "wrapt>=1.16",
    "zstandard>=0.23",
)
_EXTRAS = {
    "heic": "pillow-heif>=1.0",
    "mqtt": "paho-mqtt>=2.1",
    "onnx": "onnxruntime>=1.24.1",
    "video": "av>=18",
}
_INSTRUCTIONS = """\
# Device copy

On 64-bit Linux with Python 3.11 or newer, in a virtual environment, from this folder:

    pip install -r requirements.txt

Then:

    keras-janus classify . photo.jpg --server http://HOST:8000 --deadline-ms 200

For video add `pip install av`, and for HEIC photos `pip install pillow-heif`.
"""
_REQUIREMENTS = re.compile(rb"--find-links \.\nkeras-janus(?:\[onnx])?==([\w.]+\+device)\n")
# What may be overwritten: these two files, as long as nobody has edited them.
_OUR_TEXTS = {
    "README.md": re.compile(re.escape(_INSTRUCTIONS.encode())),
    "requirements.txt": _REQUIREMENTS,
}


def check_device_folder(bundle: Path, folder: Path) -> None:
    """Raises if a device copy of `bundle` cannot go in `folder` without harming what is there."""
    if folder.resolve() == bundle.resolve():
        raise ValueError(
            f"The device copy needs a folder of its own. Received the bundle: {folder}"
        )
    if (held := check_destination(folder)) and held.has("cloud"):
        raise ValueError(
            f"{folder} holds a full bundle, whose cloud weights a device copy would remove: "
            "choose another folder"
        )
    for name, ours in _OUR_TEXTS.items():
        if (folder / name).exists() and not ours.fullmatch((folder / name).read_bytes()):
            raise ValueError(
                f"The device copy would overwrite {folder / name}: move it, or choose another "
                "folder"
            )


def write_package(writer: Writer, *, onnx: bool) -> None:
    """Writes the wheel, and the files that say how to install it."""
    requirements = writer.folder / "requirements.txt"
    former = requirements.exists() and _REQUIREMENTS.fullmatch(requirements.read_bytes())
    writer.write(_wheel_name(_version()), _wheel())
    # pip reads `--find-links` relative to this file, so the command works from any folder. The
    # local version label cannot exist on an index, so no other package can stand in for ours.
    text = f"--find-links .\nkeras-janus{'[onnx]' * onnx}=={_version()}\n"
    writer.write(requirements.name, text.encode())
    writer.write("README.md", _INSTRUCTIONS.encode())
    if former and former[1].decode() != _version():
        writer.discard([_wheel_name(former[1].decode())])


def _wheel_name(version: str) -> str:
    return f"keras_janus-{version}-py3-none-any.whl"


def _version() -> str:
    return f"{keras_janus.__version__}+device"


def _wheel() -> bytes:
    """Zips the installed package. An installed package has no `pyproject.toml` to build from."""
    from wheel.wheelfile import WheelFile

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
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, _wheel_name(_version()))
        with WheelFile(path, "w") as wheel:
            for name, data in files.items():
                wheel.writestr(name, data)
        return path.read_bytes()
