"""`export`: a checkpoint as a function that needs only JAX."""

import os
from pathlib import Path

from protorail_jax.core import files
from protorail_jax.jobs.inputs import model_files, read_model
from protorail_jax.jobs.settings import ExportSettings, Listener
from protorail_jax.trained import exporting
from protorail_jax.trained.model import Model


def run(
    settings: ExportSettings, model: Model | str | os.PathLike[str], out: Path, listener: Listener
) -> tuple[Path, Path]:
    """Exports `model`, or the checkpoint at that path, to `out`. Returns the files that it wrote."""
    files.check_outputs(exporting.paths_of(out), model_files(model, settings.parts))
    model = read_model(model, settings.parts)
    for caveat in model.caveats():
        listener.warn(caveat)
    return exporting.export(model, out)
