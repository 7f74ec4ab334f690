"""What feedback does (§4.5.2, §4.5.3, Table 2, Figures 3 and 4), at equal training steps.

    protorail experiment --config=experiments/kitl.py --out=runs/kitl [--data=F]

It repacks every hour, which isolates the quality of the rates.
Add --expert=llm --llm_url=U --llm_model=M for a language model's row. Cost and results: docs/kitl.md.
"""

import dataclasses
from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from study_jobs.feedback import FeedbackJob, WithBadLabels, random_answers

from protorail_jax.core.errors import InputError
from protorail_jax.experiment import vm
from protorail_jax.experiment.config import Cell, Experiment, Run
from protorail_jax.experiment.findings import Findings
from protorail_jax.kitl.dialogue import Source
from protorail_jax.kitl.llm import language_model
from protorail_jax.kitl.scripted import scripted
from protorail_jax.learning.prototype_policy import OURS, PAPER
from protorail_jax.report import figures
from protorail_jax.settings import BacktestOptions, ExpertOptions, QueryOptions, RiskOptions, SiteOptions
from protorail_jax.telemetry.trace import Trace

RECIPES = {"protorail_paper": PAPER, "protorail": OURS}
SOURCES: dict[str, Source | None] = {"": None, "+scripted": scripted, "+random": random_answers}
LABELS: dict[str, Mapping] = {
    "clean": {},
    "noisy": {"noise": 0.5},
    "sparse": {"vm_share": 0.1, "hour_share": 0.25},
}
THRESHOLDS = (0.3, 0.75, 0.95)  # beside the default, 0.55
WITHOUT, WITH = "protorail_paper", "protorail_paper+scripted"
KEYS = ["setting", "policy"]


def cells(run: Run, trace: Trace) -> list[Cell]:
    expert = run.options(ExpertOptions)
    if expert.by_person or expert.feedback:
        raise InputError("This study asks about many models, so it takes no person and no log; use `train`.")
    queries = run.options(QueryOptions, **({"query_budget": 2} if run.quick else {}))

    def cell(
        base: str, suffix: str, source: Source | None, labels: str, asked: QueryOptions = queries
    ) -> Cell:
        policy = WithBadLabels(RECIPES[base], vm.model_options(run), **LABELS[labels])
        site, risk = run.options(SiteOptions, placement="repack"), run.options(RiskOptions)
        return Cell(
            base + suffix,
            FeedbackJob(policy, site, risk, run.options(BacktestOptions), source, asked),
            labels,
        )

    made = [cell(base, *source, "clean") for base in RECIPES for source in SOURCES.items()]
    if expert.expert == "llm":
        made.append(cell(WITHOUT, "+llm", language_model(expert), "clean"))
    for threshold in THRESHOLDS[:1] if run.quick else THRESHOLDS:
        asked = dataclasses.replace(queries, prototype_threshold=threshold, action_threshold=threshold)
        made.append(cell(WITHOUT, f"+scripted@{threshold}", scripted, "clean", asked))
    return made + [
        cell(WITHOUT, *source, labels) for labels in ("noisy", "sparse") for source in SOURCES.items()
    ]


def _effects(found: Findings) -> pd.DataFrame:
    calibrated = vm.summary(found.tables)[[*KEYS, "hosts_mean", "hosts_sd", "hot_rate", "hosts_at_risk"]]
    trained = vm.pooled(vm.as_trained(found.tables["frontier"]), KEYS).set_index(KEYS)
    models = found.tables["models"].groupby(KEYS)[["under_reserved", "steps"]].mean()
    return calibrated.join(
        trained[["hosts_mean", "hot_rate"]].add_suffix("_as_trained").join(models), on=KEYS
    )


def _sources(found: Findings, effects: pd.DataFrame) -> pd.DataFrame:
    """Table 2's rows that can be measured."""
    models = found.tables["models"]
    groups = models.assign(found=(models["prototypes"] == 3) & (models["agreement"] >= 0.8)).groupby(
        KEYS, sort=False
    )
    sums = groups.sum()
    table = groups[["prototypes", "agreement", "queries", "merges", "splits"]].mean()
    table.insert(2, "seeds_with_the_kinds", sums["found"].where(table["agreement"].notna()))
    table["restructuring"] = sums["restructuring"] / sums["queries"]
    table["unusable"] = sums["unusable"] / sums["queries"]
    table["answers_per_second"] = sums["queries"] / sums["answer_seconds"]
    hot = effects.set_index(KEYS)["hot_rate_as_trained"]
    before = hot.reindex([(setting, policy.split("+")[0]) for setting, policy in hot.index]).set_axis(
        hot.index
    )
    table["risk_removed"] = (1 - hot / before).where(before > 0).where(sums["queries"] > 0)
    return table.reset_index()


def _plot(axes: Axes, series: pd.DataFrame, title: str, before: pd.Series | None = None) -> None:
    hour, used, rate = series["hour"], 100 * series["used"], 100 * series["rate"]
    axes.plot(hour, used, color=figures.INK, linewidth=1, label="use")
    if before is not None:
        axes.plot(hour, 100 * before, "--", color=figures.MUTED, linewidth=1, label="rate without feedback")
    axes.plot(hour, rate, color=figures.ACCENT, label="rate" if before is None else "rate, scripted feedback")
    for where, colour, label in (
        (rate < used, figures.ALERT, "risk"),
        (rate >= used, figures.ACCENT, "waste"),
    ):
        axes.fill_between(
            hour, rate, used, where, interpolate=True, color=colour, alpha=0.25, lw=0, label=label
        )
    axes.set(xlabel="hour of the test", ylabel="% of vCPUs", ylim=(0, None))
    axes.set_title(title, loc="left", size=9)
    figures.style(axes)


def _figures(found: Findings) -> None:
    table = found.tables["series"]
    series = {key: part.reset_index(drop=True) for key, part in table.groupby(KEYS)}
    settings = [name for name in LABELS if {(name, WITHOUT), (name, WITH)} <= series.keys()]
    if not settings:
        return
    subject, height = f"{figures.shortened(table['vm_id'].iloc[0], 24)}, first seed", 0.8 + 2 * len(settings)
    whole = figures.new_figure(
        9, height, f"Rates as trained, without feedback: {subject}", found.data.synthetic
    )
    zoomed = figures.new_figure(
        9, height, f"Rates as trained, after feedback: {subject}", found.data.synthetic
    )
    rows = (
        figure.subplots(len(settings), columns, squeeze=False)
        for figure, columns in ((whole, 1), (zoomed, 2))
    )
    for setting, (axes,), pair in zip(settings, *rows, strict=True):
        before, after = series[setting, WITHOUT], series[setting, WITH]
        _plot(axes, before, f"{setting} labels")
        for zoom, sign, day in zip(pair, (1, -1), ("riskiest", "most wasteful"), strict=True):
            last = int(
                (sign * (before["used"] - before["rate"]))
                .clip(lower=0)
                .rolling(min(24, len(before)))
                .sum()
                .idxmax()
            )
            span = slice(max(last - 23, 0), last + 1)
            _plot(
                zoom, after[span], f"{setting} labels: the {day} day without feedback", before["rate"][span]
            )
    for name, figure in (("figure3", whole), ("figure4", zoomed)):
        handles = figure.axes[0].get_legend_handles_labels()
        figure.legend(*handles, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
        found.figure(name, figure)


def report(found: Findings) -> None:
    effects = _effects(found)
    formats = vm.FORMATS | dict.fromkeys(("prototypes", "queries", "merges", "splits"), ".1f")
    formats |= dict.fromkeys(("under_reserved", "hot_rate_as_trained", "risk_removed"), ".1%")
    formats |= dict.fromkeys(("restructuring", "unusable"), ".0%") | {"agreement": ".2f", "steps": ".0f"}
    formats |= {"answers_per_second": ",.2f", "hosts_mean_as_trained": ".2f"}
    caption = "Calibrated, in hindsight (hosts_at_risk), and as trained. No answer came from a person."
    found.table("effects", effects, caption, formats)
    caption = "Knowledge sources. Agreement is the adjusted Rand index with the synthetic fleet's kinds."
    found.table("table2", _sources(found, effects), caption, formats)
    _figures(found)


EXPERIMENT = Experiment(
    load=vm.load_trace,
    cells=cells,
    metrics=("hosts_mean", "hot_rate", "saved_cores"),
    report=report,
    pairs=(
        *((base + suffix, base) for base in RECIPES for suffix in ("+scripted", "+random", "+llm")),
        *((f"{WITH}@{threshold}", WITHOUT) for threshold in THRESHOLDS),
    ),
    varies=("prototype_threshold", "action_threshold"),
)
