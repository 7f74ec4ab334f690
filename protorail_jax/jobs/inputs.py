"""Reading a model that is given as itself or as the path of its checkpoint."""

import os
from pathlib import Path

from protorail_jax.rates.options import PartOptions
from protorail_jax.trained import checkpoint
from protorail_jax.trained.model import Model


def model_files(model: Model | str | os.PathLike[str], options: PartOptions) -> list[Path]:
    """What `read_model` reads, which no output may replace."""
    own = [Path(part) for part in options.parts if isinstance(part, str | os.PathLike)]
    return own + ([] if isinstance(model, Model) else checkpoint.paths_of(model))


def read_model(model: Model | str | os.PathLike[str], options: PartOptions) -> Model:
    return model if isinstance(model, Model) else checkpoint.load(model, options.parts)
