"""A model on disk: `manifest.json`, and the Orbax state in the folder that it names.

A save writes a new state folder and then replaces the manifest in one rename, so a checkpoint is at all
times the old one or the new one.
"""

import dataclasses
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import flax.errors
import jax
import numpy as np

from protorail_jax import __version__
from protorail_jax.advice.table import Row
from protorail_jax.core import files, interrupts, own_files
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import Fleet
from protorail_jax.learning.exemplars import Prototype
from protorail_jax.learning.prototype_policy import has_prototypes
from protorail_jax.model import features
from protorail_jax.policy import rates_over
from protorail_jax.settings import RiskOptions, SiteOptions
from protorail_jax.trained import migration, stored_arrays
from protorail_jax.trained.drift import USAGE_BANDS, Reference
from protorail_jax.trained.model import Caution, Model, Origin
from protorail_jax.trained.parts import MissingPartError, describe, offered, own_names, rebuild

FORMAT_VERSION = 5
MANIFEST = "manifest.json"
PROBE_TOLERANCE = 1e-3  # devices round differently
_STATE = re.compile(r"state-[0-9a-f]{12}")


def probe_rates(model: Model) -> np.ndarray:
    """On a fixed made-up fleet. They show whether today's code still makes the same model of the parts."""
    vm, hour = np.mgrid[:8, : model.policy.history_hours + 1].astype(np.float32)
    cpu, size = (vm + 1) / 16 * (1 + np.sin(hour * (vm + 1) / 8)), 1 + vm
    service = np.arange(8, dtype=np.int32) % 3 - 1
    fleet = Fleet(cpu, size > 0, size, 2 * size, cpu / 2, 100 * cpu, service, 0 * service, np.int32(0))
    with jax.default_matmul_precision("highest"):
        hours = np.array([model.policy.history_hours])
        forecast = rates_over(model.policy, model.as_only_seed, fleet, hours, effort="least")
    return np.ravel(forecast.base + forecast.margin)


def _arrays(model: Model) -> dict[str, Any]:
    """Orbax refuses an empty array, so the manifest lists those."""
    parameters = {} if model.parameters is None else model.parameters
    paths = [path for path, _ in jax.tree.leaves_with_path(parameters)]
    if not isinstance(parameters, dict) or not all(
        isinstance(getattr(k, "key", 0), str) for p in paths for k in p
    ):
        raise InputError(
            f"{model.name} cannot be saved: its parameters must be nested dicts of arrays, or None."
        )
    return {name: value for name, value in parameters.items() if name not in _empty(model)}


def _empty(model: Model) -> dict[str, Any]:
    arrays = model.parameters.items() if isinstance(model.parameters, dict) else ()
    return {name: [each.shape, each.dtype.name] for name, each in arrays if getattr(each, "size", 1) == 0}


def _manifest(model: Model) -> dict[str, Any]:
    packer = model.site.packer
    return {
        "format_version": FORMAT_VERSION,
        "written_by": f"protorail-jax {__version__}",
        "has_arrays": bool(_arrays(model)),
        "empty_arrays": _empty(model),
        "policy": model.name,
        "data": model.origin._asdict(),
        "caution": model.caution._asdict(),
        "site": vars(model.site)
        | {"packer": packer if isinstance(packer, str) else own_files.name_of(packer)},
        "platform": model.platform,
        "risk": dataclasses.asdict(model.risk),
        "parts": {"policy": describe(model.policy), "packer": describe(packer)},
        "probe_rates": probe_rates(model).tolist(),
        "features": features.names(),
        "drift_reference": model.reference._asdict(),
        "prototypes": [prototype._asdict() for prototype in model.prototypes],
        "advice": [row._asdict() for row in model.advice],
    }


def why_not_storable(model: Model) -> str | None:
    """A user's own policy may hold what no checkpoint can."""
    try:
        _arrays(model)
        describe(model.policy)
    except InputError as error:
        return str(error)
    return None


def save(model: Model, folder: str | os.PathLike[str]) -> None:
    """Saves a model as the checkpoint `folder`, and replaces any checkpoint that is there."""
    folder, manifest, state = Path(folder).resolve(), _manifest(model), f"state-{uuid.uuid4().hex[:12]}"
    files.check_output_folder(folder)
    fresh = not folder.exists()
    with interrupts.held(), files.draft_in(folder.parent if fresh else folder) as draft:
        checksums = stored_arrays.write(_arrays(model), draft / state)
        files.write_json(draft / MANIFEST, manifest | {"state": state, "sha256": checksums})
        if fresh:
            draft.rename(folder)
            return
        with files.locked(folder):
            if checksums:
                (draft / state).rename(folder / state)
            (draft / MANIFEST).replace(folder / MANIFEST)
            for old in folder.iterdir():
                if _STATE.match(old.name) and old.name != state:
                    shutil.rmtree(old, ignore_errors=True)


def _located(folder: str | os.PathLike[str]) -> Path:
    """The folder itself, or the `checkpoint` in the output folder of `train` or `backtest`."""
    inner = Path(folder) / "checkpoint"
    return inner if inner.is_dir() and not (Path(folder) / MANIFEST).exists() else Path(folder)


def paths_of(folder: str | os.PathLike[str]) -> list[Path]:
    """What `load` reads."""
    return [_located(folder) / MANIFEST, *_located(folder).glob("state-*/**/*")]


class _DamageError(InputError):
    """Already names the checkpoint, unlike the errors of the options inside it."""


def _damaged(folder: Path, what: str) -> InputError:
    return _DamageError(f"The checkpoint {folder} is damaged: {what}. Restore a copy, or run `train` again.")


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST} is not JSON ({error})") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged(folder, f"{MANIFEST} has no valid format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"The checkpoint {folder} has format_version {version}, newer than the {FORMAT_VERSION} that "
            "this release reads. Upgrade protorail-jax, or run `train` again."
        )
    return manifest


def _read_state(folder: Path, manifest: dict[str, Any]) -> dict[str, Any] | None:
    if not manifest["has_arrays"]:
        return None
    state = manifest["state"]
    if not _STATE.fullmatch(state) or not (folder / state).is_dir():
        raise _damaged(folder, f"its state folder {state!r} is missing")
    for name, checksum in manifest["sha256"].items():
        if ".." in name or stored_arrays.sha256(folder / state / name.lstrip("/")) != checksum:
            raise _damaged(folder, f"{name!r} in {state} is missing or does not match its checksum")
    try:
        return stored_arrays.read(folder / state)
    except Exception:  # Orbax and its storage layer raise many kinds
        raise _damaged(folder, f"the files in {state} cannot be read") from None


def _model(manifest: dict[str, Any], arrays: dict[str, Any] | None, own: list[Any]) -> Model:
    empty = {
        name: np.zeros(0, kind).reshape(shape)
        for name, (shape, kind) in manifest.get("empty_arrays", {}).items()
    }
    return Model(
        name=manifest["policy"],
        policy=rebuild(manifest["parts"]["policy"], own),
        parameters=arrays and arrays | empty,
        caution=Caution(**manifest["caution"]),
        site=SiteOptions(**manifest["site"] | {"packer": rebuild(manifest["parts"]["packer"], own)}),
        risk=RiskOptions(**manifest["risk"]),
        prototypes=tuple(Prototype(**prototype) for prototype in manifest["prototypes"]),
        reference=Reference(**manifest["drift_reference"]),
        origin=Origin(**manifest["data"]),
        advice=tuple(Row(**row) for row in manifest.get("advice", ())),
        platform=manifest.get("platform"),
    )


def _check(model: Model) -> None:
    """Raises ValueError or TypeError where the manifest does not fit the weights, or itself."""
    caution = model.caution
    if not 0 < caution.least <= caution.value <= caution.most < math.inf:
        raise ValueError("its caution is out of range")
    alive = model.parameters["alive"] if has_prototypes(model.policy) else []
    if [prototype.slot for prototype in model.prototypes] != np.flatnonzero(alive).tolist():
        raise ValueError("its prototypes are not those of the weights")
    if np.array([model.reference.load, *model.reference.mix], float).shape != (len(USAGE_BANDS) + 2,):
        raise ValueError("its drift reference is incomplete")
    for row in model.advice:
        np.array([row.start.removesuffix("Z"), row.stop.removesuffix("Z")], "datetime64[s]")
        if not (row.target.strip() and math.isfinite(row.vote)):
            raise ValueError("its advice is incomplete")
    if np.isnat(model.origin.end):
        raise ValueError("its data has no end")


def _gives_its_rates(model: Model, then: list[float] | None) -> bool:
    try:
        now = probe_rates(model)
    except (flax.errors.FlaxError, AssertionError, LookupError, TypeError, ValueError):
        return False
    return then is None or np.allclose(now, then, rtol=0, atol=PROBE_TOLERANCE)


def load(folder: str | os.PathLike[str], parts: Iterable[Any] = ()) -> Model:
    """Reads a checkpoint folder, or the `checkpoint` in the output folder of `train` or `backtest`.

    `parts` are the user's own that it was trained with: classes, functions, instances or Python files.
    """
    own = offered([parts] if isinstance(parts, str | os.PathLike) else parts)
    folder = _located(folder)
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} is not a checkpoint: it has no {MANIFEST}. Give the folder that `train` wrote."
        )
    with files.locked(folder):  # a save would remove the state that the manifest names
        return _load(folder, own)


def _load(folder: Path, own: list[Any]) -> Model:
    manifest = _read_manifest(folder)
    if manifest.get("features", names := features.names()) != names:
        raise InputError(
            f"The checkpoint {folder} has other features than this release computes; run `train` again."
        )
    try:
        manifest.pop("features")
        manifest = migration.upgraded(manifest)
        model = _model(manifest, _read_state(folder, manifest), own)
        _check(model)
        unchanged = _gives_its_rates(model, manifest["probe_rates"])
    except _DamageError:
        raise
    except MissingPartError as name:
        raise InputError(
            f"The checkpoint {folder} was trained with your own {name}; give the file that defines it as "
            "--parts=FILE.py, or the part itself as `parts` in Python."
        ) from None
    except KeyError as error:
        raise _damaged(folder, f"{MANIFEST} lacks {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise _damaged(folder, f"{MANIFEST} holds a bad value ({error})") from None
    if not unchanged and (yours := ", ".join(own_names(manifest["parts"]["policy"]))):
        raise InputError(
            f"The checkpoint {folder} gave other rates with the {yours} that it was trained with; pass the "
            "version of that time, or run `train` again."
        )
    if not unchanged:
        raise _damaged(folder, "its parts do not fit the weights")
    return model
