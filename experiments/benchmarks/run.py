"""Every benchmark, side by side in one run. Rivals are checked to give the same answer.

    python -m experiments.benchmarks.run [--data=TRACE] [--only=SUITES] [--quick]

It needs experiments/benchmarks/requirements.txt and a quiet machine, and takes about an hour on two cores.
"""

import importlib
import inspect
import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import pandas as pd
from absl import app, flags, logging

from protorail_jax.core.files import write_csv

# Commands come first, while this process is small and has left the accelerator to them.
SUITES = {
    "default": ("commands", "measure_default"),
    "commands": ("commands", "measure"),
    "large": ("commands", "measure_large"),
    "planned": ("commands", "measure_planned"),
    "plan": ("plan", "measure"),
    "collect": ("collect", "measure"),
    "agreement": ("agreement", "measure"),
    "replay": ("replay", "measure"),
    "best_fit": ("best_fit", "measure"),
    "training": ("training", "measure"),
    "ingestion": ("ingestion", "measure"),
}
ONLY = flags.DEFINE_list("only", list(SUITES), "The suites to run")
DATA = flags.DEFINE_string("data", None, "A real trace, for the suites that take one")
QUICK = flags.DEFINE_bool("quick", False, "Tiny sizes, to see that everything runs")
OUT = flags.DEFINE_string("out", "runs/benchmarks", "The folder for one CSV a suite")
flags.register_validator("only", lambda names: set(names) <= set(SUITES), f"choose from {', '.join(SUITES)}")


def _device_kind() -> str:
    """Asked in a process of its own: one that has opened an accelerator keeps it, or most of its memory."""
    program = "import jax; print(jax.devices()[0].device_kind)"
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, {_device_kind()}, jax {jax.__version__}", flush=True
    )
    given = {"quick": QUICK.value, "data": DATA.value}
    for name in (name for name in SUITES if name in ONLY.value):
        module, function = SUITES[name]
        measure = getattr(importlib.import_module(f"experiments.benchmarks.{module}"), function)
        rows = measure(**{each: given[each] for each in inspect.signature(measure).parameters})
        table = pd.DataFrame(rows)
        write_csv(Path(OUT.value) / f"{name}.csv", table)
        print(table.to_string(index=False, float_format="{:.4g}".format, na_rep=""), flush=True)
        if unequal := [row["benchmark"] for row in rows if row.get("must_be_equal") and row["differing"]]:
            sys.exit(f"FAILED: these must be exactly equal, and are not: {'; '.join(unequal)}.")


if __name__ == "__main__":
    app.run(main)
