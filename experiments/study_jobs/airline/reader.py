"""A file or a folder of denied-boarding reports, as one panel."""

import re

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import sources, tables
from protorail_jax.telemetry.sheets import key

from . import layouts
from .layouts import Origin
from .panel import Finding, Panel, Report, make_panel, quarter_name
from .synthetic import synthetic_panel

_SUFFIX = re.compile(
    r"(?<=...)(,? (air ?lines?|air(ways)?|inc|co|corp(oration)?|llc|codeshare)\.?| d/b/a .*| ?\*+)+$",
    re.IGNORECASE,
)


def short_name(carrier: str) -> str:
    """`United Air Lines Inc.` and `United Airlines` are both `United`; `US Airways` stays whole."""
    return _SUFFIX.sub("", carrier)


def _tables(data: str, decimal: str | None, findings: list[Finding]) -> list[tuple[Origin, list[Report]]]:
    found, unknown = [], []
    for file in sources.files(data, "data"):
        with sources.guarded(file.name):
            for sheet in tables.sheets_of(file, layouts.header_score, every=True):
                try:
                    found.append(layouts.read_sheet(sheet, decimal, findings))
                except layouts.UnknownLayout as error:
                    unknown.append(error)
                    findings.append(Finding(sheet.name, "not a table of denied boardings", "left out"))
    if unknown and not found:
        raise unknown[0]
    operating = [table for table in found if table[0] != Origin.MARKETING_WORKBOOK]
    if 0 < len(operating) < len(found):
        problem = "marketing carriers' sheets, which count the operating carriers' passengers again"
        findings.append(Finding(data, problem, "left out"))
    return sorted(operating or found, key=lambda table: table[0])


def read_panel(data: str | None, decimal: str | None = None) -> Panel:
    """The reports in `data`; without it, the synthetic panel."""
    if data is None:
        return synthetic_panel()
    findings: list[Finding] = []
    spelling: dict[str, str] = {}
    chosen: dict[tuple[str, int], tuple[Origin, Report]] = {}
    for origin, reports in _tables(data, decimal, findings):
        for report in reports:
            name = short_name(report.carrier)
            report = report._replace(carrier=spelling.setdefault(key(name) or name, name))
            first_origin, first = chosen.setdefault((report.carrier, report.quarter), (origin, report))
            if first.counts != report.counts:
                problem = f"{report.carrier}, {quarter_name(report.quarter)} differs from {first.place}"
                if first_origin == origin:
                    raise InputError(f"{report.place}: {problem}; keep one of the two.")
                findings.append(Finding(report.place, problem, "left out"))
    if not chosen:
        raise InputError(f"{data} holds no report of denied boardings; check the path given to --data.")
    return make_panel(data, [report for _, report in chosen.values()], findings)
