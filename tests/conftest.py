"""Fixtures for all tests."""

import gc
import importlib.metadata
import os
import shutil
from pathlib import Path

import pytest


def pytest_configure(config):
    """Workers and subprocesses share compiled code, and stay out of the user's own cache."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    gc.set_threshold(50_000)  # tracing makes many objects, and few of them are garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Tests compile many programs and run each on little data, so a quick compiler wins by far.
    # XLA aborts on a flag that it does not know, and the second one may not last.
    old_emitters = " --xla_cpu_use_fusion_emitters=false" * importlib.metadata.version("jaxlib").startswith(
        "0.10."
    )
    os.environ.setdefault("XLA_FLAGS", f"--xla_backend_optimization_level=0{old_emitters}")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public traces, which the project does not ship."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("PROTORAIL_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("the public traces are not at hand; set PROTORAIL_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium. `pages.py` has what tests do with it."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])
