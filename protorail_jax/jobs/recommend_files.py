"""The files of `recommend`: their names, and writing them all or none."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice, causes_of
from protorail_jax.core.progress import Tracker
from protorail_jax.jobs.settings import RecommendSettings
from protorail_jax.platforms import kubernetes, openstack
from protorail_jax.platforms.manifests import read_manifests
from protorail_jax.platforms.rendered import Rendered
from protorail_jax.rates import inputs
from protorail_jax.rates.recommendation import Recommendation

FORMAT_VERSION = 1  # of the JSON
_RATES = "rates.csv"
_IN_FORCE = "in_force.csv"  # the last table that was not withheld, while later ones are
_ROLLBACK = "rollback.sh"
_BESIDE = {
    "openstack": (_IN_FORCE, _RATES),
    "kubernetes": (_IN_FORCE, _RATES, _ROLLBACK, "apply.sh"),
    "kubevirt": (_IN_FORCE, _RATES, "restarts.csv", _ROLLBACK, "apply.sh"),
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
    output = settings.output
    if out and (out.is_dir() or not out.name):
        raise InputError(f"--out={out} is a folder; name the file to write, such as {out / 'rates.csv'}.")
    paths = list(_paths(out, _form_of(out, output.format)).values()) if out else []
    metrics = [Path(output.metrics)] if output.metrics else []
    read = (*settings.data.paths, output.manifests, output.hosts, *model_files)
    files.check_outputs([*paths, *metrics], read)
    files.check_outputs(metrics, [output.previous])


def claimed(out: Path, form: str) -> contextlib.AbstractContextManager[None]:
    """Locks the table, which the next run reads as --previous."""
    return files.claimed_file(_paths(out, form).get(_RATES, out))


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
        "unsafe": causes_of(recommendation.warnings),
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


def _table(recommendation: Recommendation, form: str) -> pd.DataFrame:
    return kubernetes.with_absent(recommendation) if form == "kubernetes" else recommendation.table


def _write_withheld(recommendation: Recommendation, out: Path, form: str) -> list[Path]:
    """Writes the table, and removes an earlier run's files for applying, but not its way back."""
    paths = {ending: path for ending, path in _paths(out, form).items() if ending != _ROLLBACK}
    in_force = recommendation.previous
    if in_force is None and paths[_RATES].exists():
        with contextlib.suppress(InputError):  # a file that is no table of rates has nothing to keep
            in_force = inputs.previous_of(str(paths[_RATES]))
    name = paths[_IN_FORCE].name if in_force else inputs.NONE_IN_FORCE
    with files.together(out.parent, [path.name for path in paths.values()]) as draft:
        if in_force:
            files.write_csv(draft / name, in_force.table)
        files.write_csv(draft / paths[_RATES].name, _table(recommendation, form).assign(in_force=name))
    return [paths[_RATES]]


def write(
    recommendation: Recommendation, rendered: Rendered, out: Path, form: str, withheld: bool
) -> list[Path]:
    """Returns the files written. A platform's files may be `withheld`, and a table never is."""
    if withheld and form in _BESIDE:
        return _write_withheld(recommendation, out, form)
    form, table = _form_of(out, form), _table(recommendation, form)
    paths = _paths(out, form)
    contents = {"": table if form == "csv" else rendered.text, _RATES: table, **rendered.beside}
    with files.together(out.parent, [path.name for path in paths.values()]) as draft:
        if form == "parquet":
            files.write_parquet(draft / out.name, table)
        elif form == "xlsx":
            _write_workbook(draft / out.name, table)
        elif form == "json":
            files.write_text(draft / out.name, _json(recommendation))
        else:
            for ending in contents.keys() & paths.keys():
                if isinstance(content := contents[ending], str):
                    files.write_text(draft / paths[ending].name, content)
                else:
                    files.write_csv(draft / paths[ending].name, content)
    return [out, *(path for ending, path in paths.items() if ending and ending in contents)]
