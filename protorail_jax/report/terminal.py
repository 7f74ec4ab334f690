"""The table and the verdict, for a terminal of 80 columns or a log."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from protorail_jax.core.text import printable
from protorail_jax.evaluation.verdict import Verdict
from protorail_jax.report import summary, wording
from protorail_jax.report.backtested import Backtested
from protorail_jax.report.wording import Finding

_TABLE_COLUMNS, _MOST_COLUMNS = 80, 100


def policy_table(verdict: Verdict) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0, width=_TABLE_COLUMNS)
    table.add_column("policy", overflow="fold")
    for column in summary.columns(verdict):
        table.add_column("\n".join(column.heading.rsplit(" ", 1)), justify="right", no_wrap=True)
    for standing in summary.ranked(verdict):
        over = standing.budget != "kept"
        name = Text.assemble(standing.policy, (" !" * over, "red"), " *" * (standing.kind == "bound"))
        style = "bold" if standing.policy in (verdict.subject, verdict.winner) else None
        table.add_row(name, *summary.cells(verdict, standing), style=style)
    table.add_row("pooled floor", *summary.floor_cells(verdict), style="dim")
    return table


def _legend(verdict: Verdict) -> str:
    standings = verdict.standings.values()
    notes = [
        "Caution was calibrated on the past. 'to buy': the fullest hour of any seed. 'budget mean',",
        "'budget peak': means over seeds, with caution chosen in hindsight.",
    ]
    if verdict.subject:
        notes.append(f"'equal risk': {summary.columns(verdict)[-1].meaning}.")
    notes += ["! over budget."] * any(standing.budget != "kept" for standing in standings)
    notes += ["* sees each period's peak ahead, as no operator can."] * any(
        standing.kind == "bound" for standing in standings
    )
    return " ".join(notes)


def _findings_table(findings: list[Finding]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for index, (topic, text, warns) in enumerate(findings):
        repeats = index and findings[index - 1].topic == topic
        table.add_row("" if repeats else topic, Text(text, "yellow" if warns else ""))
    return table


def print_run(run: Backtested) -> None:
    console = Console()
    for part in (
        Text(f"\nBack-test on {printable(run.trace.label)}", "bold"),
        Text(f"{'; '.join(summary.setup(run))}\n"),
        policy_table(run.verdict),
        Text(f"{_legend(run.verdict)}\n", "dim"),
        Text(f"{wording.headline(run.verdict)}\n", "bold"),
        _findings_table(summary.findings(run)),
    ):
        console.print(part, width=min(console.width, _MOST_COLUMNS))
    console.print(Text(f"\n{printable(run.deployment.advice)}"), width=min(console.width, _MOST_COLUMNS))
    if run.deployment.command:
        console.print(Text(f"  {printable(run.deployment.command)}"), soft_wrap=True)  # one line, to copy
