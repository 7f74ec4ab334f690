"""What a cell's training leaves: curves and checkpoints. As tables, both are saved with it and cross Ray."""

import io
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from protorail_jax.core import files
from protorail_jax.evaluation.curves import COLUMNS, Curves
from protorail_jax.experiment.config import Cell, Tables
from protorail_jax.experiment.variants import folder_name
from protorail_jax.trained import checkpoint
from protorail_jax.trained.model import Model

CURVES, CHECKPOINTS = "curves", "zipped_checkpoints"
STEPS_A_ROW = 10


def curves_table(by_fold: Sequence[Curves]) -> Tables:
    """Each row is the mean of the steps up to its own."""
    tables = {fold: table for fold, curves in enumerate(by_fold) if (table := curves.table()) is not None}
    if not tables:
        return {}
    steps = pd.concat(tables, names=["fold"]).reset_index("fold").reset_index(drop=True)
    rows = steps.groupby(["seed", "fold", (steps["step"] // STEPS_A_ROW).rename("row")])
    means = rows.agg({"step": "max"} | dict.fromkeys(COLUMNS, "mean"))
    return {CURVES: means.reset_index().drop(columns="row")}


def checkpoints_table(models: Sequence[Model]) -> Tables:
    def zipped(model: Model) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint.save(model, saved := Path(folder) / "checkpoint")
            return Path(shutil.make_archive(str(saved), "zip", saved)).read_bytes()

    return {CHECKPOINTS: pd.DataFrame({"seed": model.risk.seed, "zip": zipped(model)} for model in models)}


def folder_of(cell: Cell) -> Path:
    return Path(*(folder_name(label) for label in (cell.trace, cell.setting, cell.policy) if label))


def write_checkpoints(table: pd.DataFrame, folder: Path) -> None:
    for seed, content in zip(table["seed"], table["zip"], strict=True):
        with files.replacing_folder(folder / f"seed_{seed:d}") as draft:
            zipfile.ZipFile(io.BytesIO(content)).extractall(draft)
