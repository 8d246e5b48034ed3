import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def digits():
    folder = os.environ.get("ARROW_DEVICE_TEST_DATA")
    if not folder:
        pytest.skip("needs ARROW_DEVICE_TEST_DATA")
    return Path(folder) / "digits.parquet"


@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    """Another project's module, built on the crate's `python` feature."""
    target = ROOT / "target" / "extension"
    settings = {"PYO3_PYTHON": sys.executable, "PYO3_BUILD_EXTENSION_MODULE": "1"}
    build = ["cargo", "build", "--quiet", "--target-dir", target]
    subprocess.run(build, cwd=ROOT / "tests/extension", env=os.environ | settings, check=True)
    library = tmp_path_factory.mktemp("extension") / "extension.so"
    shutil.copy(target / "debug/libextension.so", library)
    spec = importlib.util.spec_from_file_location("extension", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def stand_in():
    """Code that loads the stand-in CUDA driver as `driver`."""
    build = [ROOT / "tests/stand_in/build", ROOT / "target/tmp"]
    library = subprocess.run(build, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    return f"import ctypes; driver = ctypes.CDLL({library!r})\n"


@pytest.fixture
def python():
    """Runs code in a new interpreter, which has to end cleanly, and returns what it printed."""

    def run(*parts):
        code = "".join(textwrap.dedent(part) for part in parts)
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
