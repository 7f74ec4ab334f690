"""config.json: what a run was made from."""

import importlib.metadata
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from protorail_jax import __version__
from protorail_jax.core import files, sources

FILE_NAME = "config.json"
_LIBRARIES = ("orbax-checkpoint", "pandas")  # beside those that compute


def write_config(folder: Path, data: Any, own: Mapping[str, Any]) -> dict[str, Any]:
    """Writes `own` with the data's hash and the versions, and returns it all. `data` is as an experiment's.

    Credentials live only in --headers_file, whose content is never copied.
    """
    named = {name: getattr(data, name) for name in ("label", "source", "synthetic") if hasattr(data, name)}
    versions = sources.versions() | {name: importlib.metadata.version(name) for name in _LIBRARIES}
    versions |= {"protorail": __version__, "python": platform.python_version()}
    backend = {"backend": jax.default_backend()}
    config = {**own, "data": named | {"sha256": data.digest()}, "versions": versions | backend, **backend}
    files.write_json(folder / FILE_NAME, config)
    return config
