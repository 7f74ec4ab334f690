"""What was read, what was left out, and what should make a user wary."""

import dataclasses
from typing import Any

import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK, last_live
from protorail_jax.core.notices import Notice, causes_of
from protorail_jax.core.text import counted, printable
from protorail_jax.telemetry.hourly import Hourly
from protorail_jax.telemetry.samples import FINE_MINUTES, PLAUSIBLE_PEAK, SECONDS_PER_HOUR, Reading, clock

_IMPOSSIBLE_SHARE = 0.2  # of the VM-hours; fewer implausible peaks are glitches, not a wrong unit
_NOTABLE_SHARE = 0.01
_MOST_LOST_SHARE = 0.1  # of the rows; fewer are gaps, which every command allows for
_LATE_SAMPLE = 1.05  # hourly samples may come a little late
_PINNED_PEAK, _PINNED_SHARE = 0.99, 0.5


@dataclasses.dataclass(frozen=True)
class Audit:
    """Counts are of the data as it was read, before usage is clipped to 100%."""

    source: str
    layout: str
    synthetic: bool
    rows: int  # that were used
    dropped: dict[str, int]  # reason -> rows
    first_dropped: dict[str, str]  # reason -> place
    step_seconds: int | None
    vms: int
    services: int
    clusters: int
    first_hour: str  # UTC
    last_hour: str
    hours: int
    empty_hours: int  # without any row
    vm_hours: int
    missing_vm_hours: int  # between a VM's first and last hour, in hours that have other rows
    vms_with_gaps: int
    short_vms: int  # with under 24 hours
    resized_vms: int
    vms_without_memory: int
    mean_peak: float  # clipped
    highest_peak: float
    vm_hours_over_100: int
    saturated_vms: int  # at their limit in most hours
    notes: tuple[str, ...]
    notices: tuple[Notice, ...]  # what every command should print
    overstated: str | None = None  # a line on what the step in use costs, if the data is finer
    conflicting_vm_hours: int = 0  # in which rows give a VM different usage at one time

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(notice.text for notice in self.notices)

    def lines(self) -> list[str]:
        """Plain text; the warnings come last."""
        groups = [counted(self.vms, "VM")]
        groups += [
            counted(count, noun)
            for count, noun in ((self.services, "service"), (self.clusters, "cluster"))
            if count
        ]
        every = f", a sample every {_duration(self.step_seconds)}" if self.step_seconds else ""
        lines = [
            f"Source: {self.source} ({self.layout})",
            f"Fleet: {', '.join(groups)}; {self.resized_vms:,} resized",
            f"Span: {self.first_hour} to {self.last_hour} UTC, {self.hours / HOURS_PER_DAY:.1f} days",
            f"Read: {counted(self.rows, 'row')}{every}, to {counted(self.vm_hours, 'hourly peak')}",
            f"Usage: the mean peak is {self.mean_peak:.1%} and the highest {self.highest_peak:.0%}; "
            f"{counted(self.vm_hours_over_100, 'VM-hour')} over 100%, counted as 100%",
            f"Gaps: {counted(self.missing_vm_hours, 'VM-hour')} in {counted(self.vms_with_gaps, 'VM')}; "
            f"{counted(self.empty_hours, 'hour')} without any row",
            f"Short histories: {counted(self.short_vms, 'VM')} with under {HOURS_PER_DAY} hours",
        ]
        for reason, rows in self.dropped.items():
            place = f" (first at {self.first_dropped[reason]})" if reason in self.first_dropped else ""
            lines.append(f"Dropped: {counted(rows, 'row')}: {reason}{place}")
        if not self.dropped:
            lines.append("Dropped: no rows")
        return [*map(printable, lines), *filter(None, [self.overstated]), *self.notes, *self.warnings]

    def as_dict(self) -> dict[str, Any]:
        facts = {name: value for name, value in dataclasses.asdict(self).items() if name != "notices"}
        return facts | {"warnings": self.warnings, "unsafe": causes_of(self.notices)}


def _duration(seconds: int) -> str:
    if seconds < 120:
        return f"{seconds} s"
    return f"{seconds / 60:.0f} min" if seconds < SECONDS_PER_HOUR else f"{seconds / SECONDS_PER_HOUR:.3g} h"


def audit(
    hourly: Hourly, reading: Reading, source: str, step_seconds: int | None, conflicts: dict[str, int]
) -> Audit:
    """Also refuses usage that no VM can have. `conflicts` counts hours by VM."""
    usage, live = hourly.measures["cpu_peak"], hourly.live
    history, observed = live.sum(axis=1), live.any(axis=0)
    vm_hours, hours = int(history.sum()), live.shape[1]
    _check_plausible(hourly, reading, source, vm_hours)
    observed_so_far = np.cumsum(observed)
    first, last = live.argmax(axis=1), last_live(live)
    missing = observed_so_far[last] - observed_so_far[first] + 1 - history
    vcpus, memory = hourly.measures["vcpus"], hourly.measures.get("memory_gb")
    resized = (live & (vcpus != vcpus[np.arange(len(first)), first][:, None])).any(axis=1)
    over = usage > 1
    services, clusters = (len(set(hourly.labels.get(name, ())) - {""}) for name in ("service", "cluster"))
    facts = Audit(
        source=source,
        layout=", ".join(sorted(reading.layouts)),
        synthetic=reading.synthetic,
        rows=reading.rows,
        dropped=dict(sorted(reading.dropped.items())),
        first_dropped=reading.first_dropped,
        step_seconds=step_seconds,
        vms=len(history),
        services=services,
        clusters=clusters,
        first_hour=clock(hourly.first_hour * SECONDS_PER_HOUR),
        last_hour=clock((hourly.first_hour + hours - 1) * SECONDS_PER_HOUR),
        hours=hours,
        empty_hours=int((~observed).sum()),
        vm_hours=vm_hours,
        missing_vm_hours=int(missing.sum()),
        vms_with_gaps=int((missing > 0).sum()),
        short_vms=int((history < HOURS_PER_DAY).sum()),
        resized_vms=int(resized.sum()),
        vms_without_memory=len(history) if memory is None else int((memory.max(axis=1) <= 0).sum()),
        mean_peak=float((usage.sum(where=live & ~over, dtype=np.float64) + over.sum()) / vm_hours),
        highest_peak=float(usage.max()),
        vm_hours_over_100=int(over.sum()),
        saturated_vms=int(((usage >= _PINNED_PEAK).sum(axis=1) > _PINNED_SHARE * history).sum()),
        notes=(),
        notices=(),
        overstated=reading.overstated,
        conflicting_vm_hours=sum(conflicts.values()),
    )
    if facts.conflicting_vm_hours:
        text = (
            f"Conflicting rows in {counted(facts.conflicting_vm_hours, 'VM-hour')}, most for "
            f"{max(conflicts, key=conflicts.__getitem__)!r}: one VM and time has several values, and the "
            "highest is used. If they are of different VMs, add a cluster or host column."
        )
        if facts.conflicting_vm_hours > _NOTABLE_SHARE * vm_hours:
            reading.warn(text, "conflicting_inputs")
        else:
            reading.note(text)
    _comment_on_coarseness(facts, hourly, reading)
    _comment(facts, reading)
    if "mem_peak" in hourly.measures and (hourly.measures["mem_peak"] > PLAUSIBLE_PEAK).sum() > vm_hours / 2:
        reading.warn(
            "mem_peak looks like percent, but is read as a share; put a % sign in its header.",
            "conflicting_inputs",
        )
    return dataclasses.replace(
        facts,
        notes=tuple(map(printable, reading.notes)),
        notices=tuple(Notice(printable(text), cause) for text, cause in reading.notices),
    )


def _check_plausible(hourly: Hourly, reading: Reading, source: str, vm_hours: int) -> None:
    usage = hourly.measures["cpu_peak"]
    implausible = int((usage > PLAUSIBLE_PEAK).sum())
    if not implausible or reading.any_peak_is_plausible:
        return
    vm = hourly.vm_ids[usage.max(axis=1).argmax()]
    finding = (
        f"Usage is over {PLAUSIBLE_PEAK:.0%} of the vCPUs in {implausible:,} of {vm_hours:,} VM-hours, "
        f"up to {usage.max():,.0%} for {vm!r}."
    )
    # A percentage does not rest on the size, so only a wrong unit makes it that high for long.
    if reading.options.cpu_unit == "percent" and implausible > _NOTABLE_SHARE * vm_hours:
        raise InputError(
            f"{source}: {finding} --cpu_unit=percent is wrong; vCenter's API counts in hundredths of a "
            "percent, which is --cpu_unit=hundredths."
        )
    if implausible > _IMPOSSIBLE_SHARE * vm_hours:
        raise InputError(
            f"{source}: {finding} No VM can use that much; check the sizes and the unit (--cpu_unit)."
        )
    reading.warn(f"{finding} Check those VMs' sizes and metrics.", "unknown_size")


def _comment_on_coarseness(facts: Audit, hourly: Hourly, reading: Reading) -> None:
    minutes = hourly.measures.get("mean_minutes", np.zeros(1))
    if (facts.step_seconds or 0) > SECONDS_PER_HOUR * _LATE_SAMPLE:
        finding = f"Samples are {_duration(facts.step_seconds or 0)} apart"
    elif (coarse := (minutes > FINE_MINUTES).sum()) > _NOTABLE_SHARE * facts.vm_hours:
        span = _duration(round(60 * minutes.max()))
        finding = f"{min(coarse / facts.vm_hours, 1):.0%} of the VM-hours have averages over up to {span}"
    else:
        return
    reading.warn(
        f"{finding}, so peaks are hidden and the real risk is higher than it looks. Export maxima, or "
        f"samples at most {FINE_MINUTES} minutes apart.",
        "coarse_samples",
    )


def _comment(facts: Audit, reading: Reading) -> None:
    lost = reading.lost
    if lost > _NOTABLE_SHARE * facts.rows:
        reading.warn(
            f"{lost:,} of {lost + facts.rows:,} rows could not be used; `ingest` lists the reasons.",
            "missing_vms" if lost > _MOST_LOST_SHARE * facts.rows else None,
        )
    covered = (facts.hours - facts.empty_hours) * max(1, round((facts.step_seconds or 0) / SECONDS_PER_HOUR))
    if covered < HOURS_PER_WEEK:
        reading.warn("The data covers less than a week, so it may miss weekly peaks.", "short_history")
    if covered < facts.hours / 2:
        reading.warn(
            f"{facts.empty_hours:,} of {facts.hours:,} hours have no row at all; they count toward nothing."
        )
    if facts.vm_hours_over_100 > _IMPOSSIBLE_SHARE * facts.vm_hours:
        share = facts.vm_hours_over_100 / facts.vm_hours
        reading.warn(
            f"Usage exceeds the size in {share:.0%} of the VM-hours; check the sizes and --cpu_unit.",
            "unknown_size",
        )
    if facts.vms_without_memory:
        which = (
            "" if facts.vms_without_memory == facts.vms else f" for {counted(facts.vms_without_memory, 'VM')}"
        )
        reading.warn(f"Memory is unknown{which}, and takes no room on the hosts.")
    if facts.saturated_vms:
        reading.note(
            f"At the limit: {counted(facts.saturated_vms, 'VM')} at 100% in most hours; demand may be higher"
        )
