"""The airline study's tables and figures."""

import dataclasses

import numpy as np
import pandas as pd

from protorail_jax.core import files
from protorail_jax.experiment import Findings
from protorail_jax.report import prototype_plot

from . import emulator, features, scoring
from .domain import Domain, emulator_of, span
from .panel import Finding, quarter_name

_MILLION = 1e6
_UNITS = "Simulated, in millions of dollars a quarter for all carriers, under assumptions.csv."


def data_and_assumptions(findings: Findings, domain: Domain) -> None:
    panel, options = domain.panel, domain.options
    rows = [(f.name, str(getattr(options, f.name)), f.metadata["help"]) for f in dataclasses.fields(options)]
    rows.append(("risk", f"{domain.risk:g}", "Budget: denied boardings a boarding"))
    split = ", ".join(f"{name} {span(panel, mask)}" for name, mask in domain.split._asdict().items())
    caption = f"Assumed, not data: the reports hold only boardings and denials. The split is {split}."
    findings.table("assumptions", pd.DataFrame(rows, columns=["flag", "value", "meaning"]), caption)

    noted = pd.DataFrame(panel.findings, columns=Finding._fields)
    files.write_csv(findings.out / "data_findings.csv", noted)
    kept = (noted["action"] == "kept").sum()
    findings.say(
        f"Notes in data_findings.csv: {kept} on suspect rows, kept; {len(noted) - kept} on what was left out."
    )
    if domain.split.training.any(axis=1).sum() < features.WINDOW_QUARTERS:
        findings.say("Warning: there are under two years to train on, too few to compare learners.")


def emulator_errors(findings: Findings, domain: Domain) -> None:
    fitted = emulator_of(domain.panel, domain.options.test_share)
    rows = [
        {"period": name} | row
        for name, mask in scoring.periods(domain).items()
        for row in emulator.forecast_errors(fitted, domain.panel, mask)
    ]
    caption = (
        "The emulator one quarter ahead, after its fit: mean absolute error of the logarithm (0.1 is 10%)."
    )
    formats = dict.fromkeys(("gbdt", "seasonal_naive", "last_quarter"), ".3f")
    findings.table("emulator", pd.DataFrame(rows), caption, formats)


def table1(findings: Findings, domain: Domain) -> None:
    """One table for the whole test, and one for each of its parts."""
    by_period = findings.tables["periods"].groupby("period", sort=False)
    for name, (period, rows) in zip(
        ("table1", "table1_before_2020", "table1_from_2020"), by_period, strict=False
    ):
        means = rows.groupby(["basis", "policy"], sort=False)[["cost", "profit", "denial_rate"]].mean()
        means[["cost", "profit"]] /= _MILLION
        table = means.loc["as_trained"].add_suffix("_as_trained").join(means.loc["calibrated"])
        table["profit_at_risk"] = means.loc["hindsight", "profit"]
        caption = (
            f"Flight tickets, {period}: as trained; calibrated on the past to {domain.risk:.3%} denied; "
            f"and the profit at exactly that risk, in hindsight. {_UNITS}"
        )
        formats = {column: ".3%" if "rate" in column else ".1f" for column in table}
        findings.table(name, table.reset_index(), caption, formats)


def sensitivity(findings: Findings) -> None:
    means = findings.tables["sensitivity"].pivot_table("profit_at_risk", "policy", "assumption", sort=False)
    caption = (
        f"Profit at the risk budget in hindsight, each policy trained anew under each assumption. {_UNITS}"
    )
    findings.table(
        "sensitivity_summary", (means / _MILLION).reset_index(), caption, dict.fromkeys(means, ".1f")
    )


def prototypes(findings: Findings, domain: Domain, policy: str) -> None:
    """Figure 5b: each prototype's nearest trajectory over those of its members."""
    if "members" not in findings.tables or policy not in set(findings.tables["members"]["policy"]):
        return
    panel, options = domain.panel, domain.options
    rates = domain.expert * options.most_extra_tickets / options.seats
    windows = np.where(features.windows(panel.reported), features.windows(rates), np.nan)

    def quarters(rows: pd.DataFrame) -> np.ndarray:
        return (4 * rows["year"] + rows["quarter"] - 1).to_numpy()

    def trajectories(rows: pd.DataFrame) -> np.ndarray:
        return windows[
            quarters(rows) - panel.quarters[0], pd.Index(panel.carriers).get_indexer(rows["carrier"])
        ]

    panels = []
    for slot, rows in findings.tables["members"].query("policy == @policy").groupby("prototype"):
        exemplar, members = rows[rows["exemplar"]], rows[~rows["exemplar"]]
        name = f"{exemplar['carrier'].iloc[0]}, before {quarter_name(quarters(exemplar)[0])}"
        panels.append(
            prototype_plot.Panel(
                f"P{slot}", trajectories(exemplar)[0], name, trajectories(members), len(members)
            )
        )
    figure = prototype_plot.prototype_figure(
        panels,
        f"Prototypes of {policy}, first seed",
        synthetic=panel.synthetic,
        x_label="Quarters before the decision",
        y_label="Expert's overbooking (derived)",
    )
    drawn = windows[domain.split.training]
    for axes in figure.axes:  # one scale, close to the rates: they differ by hundredths
        axes.set_ylim(0.95 * np.nanmin(drawn), 1.05 * np.nanmax(drawn))
    findings.figure(f"prototypes_{policy}", figure)
