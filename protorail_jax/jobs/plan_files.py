"""A plan's folder. Its files replace the last plan's together, and that plan's way back is kept."""

import hashlib
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from protorail_jax.core import files
from protorail_jax.planning import scripts
from protorail_jax.report import plan_page

TABLES = ("hosts", "placement", "moves", "oversized", "sizes", "load", "waves")
FOR_READING = (*(f"{name}.csv" for name in TABLES), "report.html", "plan.json")


class Planned(NamedTuple):
    """The tables of the CSV files of these names, and the content of plan.json."""

    hosts: pd.DataFrame
    placement: pd.DataFrame
    moves: pd.DataFrame
    oversized: pd.DataFrame
    summary: dict[str, Any]
    sizes: pd.DataFrame
    load: pd.DataFrame
    waves: pd.DataFrame  # empty, and no file, unless the goal is patch


def _keep_the_way_back(out: Path, old_scripts: list[str], new_scripts: dict[str, str]) -> Path | None:
    """Copies the last plan's rollback scripts, with its moves, to a folder under earlier/. Returns that."""
    rollbacks = {name: (out / name).read_bytes() for name in old_scripts if name.split(".")[-2] == "rollback"}
    if all(new_scripts.get(name, "").encode() == content for name, content in rollbacks.items()):
        return None
    made = time.strftime("%Y-%m-%dT%H%MZ", time.gmtime((out / min(rollbacks)).stat().st_mtime))
    folder = out / "earlier" / f"{made}-{hashlib.sha256(b''.join(rollbacks.values())).hexdigest()[:8]}"
    with files.replacing_folder(folder) as draft:
        for name in (*rollbacks, "moves.csv", "waves.csv", "placement.csv", "plan.json"):
            if (out / name).is_file():
                shutil.copy2(out / name, draft)
    return folder


def write(planned: Planned, new_scripts: dict[str, str], out: Path) -> Path | None:
    """Returns the folder in which the last plan's rollback now lies, if it had one."""
    old_scripts = sorted(path.name for path in out.iterdir() if scripts.NAME.fullmatch(path.name))
    with files.together(out, [*dict.fromkeys([*new_scripts, *old_scripts]), *FOR_READING]) as draft:
        for name in TABLES if len(planned.waves) else TABLES[:-1]:
            files.write_csv(draft / f"{name}.csv", getattr(planned, name))
        for name, text in new_scripts.items():
            files.write_text(draft / name, text)
        page = plan_page.render(
            planned.summary, {name: getattr(planned, name) for name in TABLES}, list(new_scripts)
        )
        files.write_text(draft / "report.html", page)
        files.write_json(draft / "plan.json", planned.summary)
        return _keep_the_way_back(out, old_scripts, new_scripts)
