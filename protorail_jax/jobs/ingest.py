"""`ingest`: any supported source to the tidy table, with an audit."""

from pathlib import Path

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.jobs.settings import IngestSettings
from protorail_jax.telemetry import tidy
from protorail_jax.telemetry.audit import Audit
from protorail_jax.telemetry.load import load_hourly


def run(settings: IngestSettings, out: Path, audit_out: Path | None = None) -> Audit:
    """Writes the tidy table to `out`, and the audit as JSON to `audit_out`."""
    if out.suffix.lower() not in (".parquet", ".csv"):
        raise InputError(f"--out={out} must end in .parquet or .csv.")
    files.check_outputs(filter(None, (out, audit_out)), settings.data.paths)
    hourly, audit = load_hourly(settings.data)
    if out.suffix.lower() == ".csv":
        tidy.write_tidy_csv(out, hourly)
    else:
        tidy.write_tidy_parquet(out, hourly, audit.synthetic, audit.notices)
    if audit_out:
        files.write_json(audit_out, audit.as_dict())
    return audit
