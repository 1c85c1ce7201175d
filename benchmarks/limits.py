"""What one core of this CPU can do at most. Compiles limits.cpp for it."""

import functools
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Limits(NamedTuple):
    multiply_adds: float  # a second, in int8
    bytes: float  # a second, from memory


@functools.cache
def limits():
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        flags = ["-std=c++20", "-O2", "-march=native", f"-I{here.parent / 'csrc'}"]
        subprocess.run(["c++", *flags, here / "limits.cpp", "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program]).split()))


if __name__ == "__main__":
    print(limits())
