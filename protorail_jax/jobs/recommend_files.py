"""The files of `recommend`: their names, and writing them all or none."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice
from protorail_jax.core.progress import Tracker
from protorail_jax.deploy import kubernetes, openstack
from protorail_jax.deploy.manifests import read_manifests
from protorail_jax.deploy.recommendation import Recommendation
from protorail_jax.deploy.rendered import Rendered
from protorail_jax.jobs.settings import RecommendSettings

FORMAT_VERSION = 1  # of the JSON
_RATES = "rates.csv"
_BESIDE = {
    "openstack": (_RATES,),
    "kubernetes": (_RATES, "rollback.sh", "apply.sh"),
    "kubevirt": (_RATES, "restarts.csv", "rollback.sh", "apply.sh"),
}
_TABLES = {".json": "json", ".parquet": "parquet", ".pq": "parquet", ".xlsx": "xlsx"}
_TEXTS = {".csv": ("csv",), ".tsv": (), ".json": ("json",), ".sh": ("openstack",)} | dict.fromkeys(
    (".yaml", ".yml"), ("kubernetes", "kubevirt")
)
_PACKED = (".gz", ".bz2", ".xz", ".zip", ".tar")
_NEVER = (".zst", ".lz4", ".7z", ".xls", ".ods", ".feather", ".arrow")


def _form_of(out: Path, form: str) -> str:
    """The table takes the form that its name asks for. A name that promises other bytes is refused."""
    *_, inner, suffix = ["", "", *map(str.lower, out.suffixes)]
    if form == "csv" and suffix in _TABLES:
        return _TABLES[suffix]
    binary = suffix in _PACKED or _TABLES.get(suffix, "json") != "json"
    if suffix in _NEVER or (binary and (form != "csv" or inner in _TABLES)):
        fitting = {"csv": ".csv, .csv.gz, .json, .parquet or .xlsx", "json": ".json", "openstack": ".sh"}
        raise InputError(f"--out={out} cannot hold --format={form}; end it in {fitting.get(form, '.yaml')}.")
    return form


def misnamed(out: Path, form: str) -> list[str]:
    """A warning if the name is that of another text format."""
    form, suffix = _form_of(out, form), out.suffix.lower()
    if form in _TEXTS.get(suffix, (form,)):
        return []
    return [f"{out} holds {form} output, which its name does not say; check --format and --out."]


def _paths(out: Path, form: str) -> dict[str, Path]:
    """By ending. `out` itself has none, and comes last."""
    return {ending: out.with_name(f"{out.stem}.{ending}") for ending in _BESIDE.get(form, ())} | {"": out}


def check(out: Path | None, settings: RecommendSettings, model_files: Iterable[Path]) -> None:
    """Fails if `write` would, or would overwrite an input other than --previous. Creates nothing."""
    data, output = settings.data, settings.output
    if out and (out.is_dir() or not out.name):
        raise InputError(f"--out={out} is a folder; name the file to write, such as {out / 'rates.csv'}.")
    paths = list(_paths(out, _form_of(out, output.format)).values()) if out else []
    metrics = [Path(output.metrics)] if output.metrics else []
    # A folder as --data may hold the outputs too.
    given = (data.data, data.inventory, data.headers_file, output.manifests, output.hosts)
    inputs = [*(Path(path) for path in given if path and not Path(path).is_dir()), *model_files]
    files.check_outputs([*paths, *metrics], inputs)
    files.check_outputs(metrics, [output.previous])


def render(
    recommendation: Recommendation, settings: RecommendSettings, track: Tracker
) -> tuple[Recommendation, Rendered]:
    """A platform's files, and the recommendation with that platform's columns and warnings."""
    output, rendered = settings.output, Rendered()
    if output.format == "openstack":
        rendered = openstack.render(recommendation, output.hosts, track, settings.current.current_ratio)
    elif output.format in ("kubernetes", "kubevirt"):
        manifests = read_manifests(output.manifests) if output.manifests else None
        rendered = kubernetes.render(recommendation, output.format, manifests)
    table = recommendation.table.assign(**rendered.columns)
    warnings = [*recommendation.warnings, *map(Notice, rendered.warnings)]
    return dataclasses.replace(recommendation, table=table, warnings=warnings), rendered


def _json(recommendation: Recommendation) -> str:
    """A line for each VM."""
    table = recommendation.table
    head = {
        "format_version": FORMAT_VERSION,
        "totals": recommendation.totals,
        "warnings": [each.text for each in recommendation.warnings],
    }
    rows = map(json.dumps, table.astype(object).where(table.notna(), None).to_dict("records"))
    return json.dumps(head)[:-1] + ', "vms": [\n' + ",\n".join(rows) + "\n]}\n"


def _write_workbook(path: Path, table: pd.DataFrame) -> None:
    from openpyxl.utils.exceptions import IllegalCharacterError

    try:
        files.inert(table).to_excel(path, index=False, sheet_name="rates", engine="openpyxl")
    except IllegalCharacterError:
        raise InputError("A name has a control character, which .xlsx cannot hold; write .csv.") from None


def write(recommendation: Recommendation, rendered: Rendered, out: Path, form: str) -> list[Path]:
    form, table = _form_of(out, form), recommendation.table
    paths = _paths(out, form)
    with files.together(out.parent, [path.name for path in paths.values()]) as draft:
        contents = {_RATES: table, "": table if form == "csv" else rendered.text, **rendered.beside}
        if form == "parquet":
            files.write_parquet(draft / out.name, table)
        elif form == "xlsx":
            _write_workbook(draft / out.name, table)
        elif form == "json":
            files.write_text(draft / out.name, _json(recommendation))
        else:
            for ending, path in paths.items():
                if isinstance(content := contents[ending], str):
                    files.write_text(draft / path.name, content)
                else:
                    files.write_csv(draft / path.name, content)
    return [out, *list(paths.values())[:-1]]
