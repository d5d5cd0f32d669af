"""A 64-bit Arm board under QEMU, in the folder that .ci/make-arm-board fills."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

_FEATURES = "fp asimd evtstrm crc32 cpuid"
# Each core's part number and features, as Linux lists them on a Raspberry Pi 4 and 5.
CORES = {
    "cortex-a72": ("0xd08", _FEATURES),
    "cortex-a76": ("0xd0b", f"{_FEATURES} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"),
}
_CPUINFO = """\
processor\t: {index}
Features\t: {features}
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: {part}
CPU revision\t: 1

"""


def output_of(*command, env=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(device, root, packages):
    """Installs what the device copy asks for into `packages`, as wheels for the board's Python."""
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    # pip takes a tag literally. These go up to glibc 2.28, which every board's system has.
    tags = ["2014", *(f"_2_{minor}" for minor in range(17, 29))]
    output_of(
        *(sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary", ":all:"),
        *(f"--platform=manylinux{tag}_aarch64" for tag in tags),
        *("--python-version", version, "--target", packages, "-r", device / "requirements.txt"),
    )


@dataclass
class Board:
    root: Path
    packages: Path
    core: str

    def python(self, *arguments):
        """Runs Python on the board, where it sees only `packages`. Returns what it prints."""
        self._write_cpuinfo()
        qemu = [self.root / "usr/bin/qemu-aarch64-static", "-L", self.root, "-cpu", self.core]
        env = {"PYTHONPATH": str(self.packages), "KERAS_JANUS_CACHE": str(self.packages / "cache")}
        return output_of(*qemu, self.root / "usr/bin/python3", "-P", "-S", *arguments, env=env)

    def keras_janus(self, *arguments):
        return self.python(self.packages / "bin/keras-janus", *arguments)

    def _write_cpuinfo(self):
        """LiteRT reads it, and crashes on an x86 one. QEMU looks for each file in `root` first."""
        part, features = CORES[self.core]
        entries = [
            _CPUINFO.format(index=index, part=part, features=features)
            for index in range(os.cpu_count())
        ]
        (self.root / "proc").mkdir(exist_ok=True)
        (self.root / "proc/cpuinfo").write_text("".join(entries))
