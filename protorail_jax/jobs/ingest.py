"""`ingest`: any supported source to the tidy table, with an audit."""

from pathlib import Path

import pandas as pd

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.jobs.inputs import read_hourly
from protorail_jax.jobs.settings import IngestSettings
from protorail_jax.telemetry import tidy
from protorail_jax.telemetry.audit import Audit
from protorail_jax.telemetry.hourly import Hourly


def run(
    settings: IngestSettings,
    out: Path | None,
    audit_out: Path | None = None,
    table: pd.DataFrame | None = None,
) -> tuple[Hourly, Audit]:
    options = settings.data
    if out and out.suffix.lower() not in (".parquet", ".csv"):
        raise InputError(f"--out={out} must end in .parquet or .csv.")
    taken = [Path(path).expanduser().resolve() for path in (options.data, options.inventory) if path]
    for path in filter(None, (out, audit_out)):
        if path.resolve() in taken:
            raise InputError(
                f"{path} is in use as an input or output, and would be lost; choose another name."
            )
        files.check_output_folder(path.parent)
        taken.append(path.resolve())

    hourly, audit = read_hourly(options, table)
    if out and out.suffix.lower() == ".csv":
        tidy.write_tidy_csv(out, hourly)
    elif out:
        tidy.write_tidy_parquet(out, hourly, audit.synthetic, audit.notices)
    if audit_out:
        files.write_json(audit_out, audit.as_dict())
    return hourly, audit
