"""Reads a span day by day. The server takes each step's maximum, so little data travels."""

import collections
import time
from collections.abc import Iterator

import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import times
from protorail_jax.telemetry.grid import MAX_DAYS
from protorail_jax.telemetry.guests import Guest
from protorail_jax.telemetry.prometheus.client import Server
from protorail_jax.telemetry.prometheus.naming import (
    OWNERS,
    Identity,
    Known,
    Labels,
    as_exported,
    check_own_labels,
)
from protorail_jax.telemetry.prometheus.presets import PRESETS, Preset, info_query, matchers, resolve
from protorail_jax.telemetry.prometheus.ranges import CHUNK_HOURS, Ranges, Series, over_step
from protorail_jax.telemetry.rows import NEEDS_SPEED
from protorail_jax.telemetry.samples import (
    BYTES_PER_GIB,
    LABELS,
    SECONDS_PER_HOUR,
    Reading,
    Samples,
    clock,
    texts,
)

DEFAULT_DAYS = 28

_Named = list[tuple[Identity, Series]]


def read(server: Server, reading: Reading) -> Iterator[Samples]:
    """The usage, sizes and hosts that `server` has for the span and the queries in `reading.options`."""
    preset, hours = resolve(reading.options), _hours(reading)
    reading.layouts.add(f"Prometheus, {reading.options.preset or 'own query'}")
    if "rate(" in preset.usage and reading.options.preset:
        reading.rate_minutes = reading.options.rate_minutes
        span = "hour" if reading.step_minutes == 60 else "slot"
        reading.note(f"A peak is the {span}'s highest {reading.options.rate_minutes}-minute rate.")
    reading.in_cores = preset.unit in ("cores", "mhz")
    if preset.unit == "mhz" and reading.options.core_mhz is None:
        raise InputError(f"--cpu_query: {NEEDS_SPEED}")
    reading.core_mhz = reading.options.core_mhz if preset.unit == "mhz" else None
    reading.any_peak_is_plausible |= preset.containers
    reading.repeats_are_normal = bool(reading.options.preset)
    reading.leaves_out_unsized, reading.containers = True, preset.containers
    scan = _Scan(server, preset, reading)
    for start in range(0, len(hours), CHUNK_HOURS):
        yield from scan.samples(hours[start : start + CHUNK_HOURS])
    if scan.last_hour is None:
        raise _explained_silence(server, preset, hours, reading)
    reading.guests += scan.guests(scan.last_hour)


def _hours(reading: Reading) -> range:
    """The whole hours to read: none is still running, or runs past `--until`."""
    since, until = times.window(reading.options)
    end = int(time.time() if until is None else min(until, time.time())) // SECONDS_PER_HOUR
    start = end - DEFAULT_DAYS * 24 if since is None else -(-since // SECONDS_PER_HOUR)
    if not 0 < end - start <= MAX_DAYS * 24:
        raise InputError(f"--since and --until must span from one whole past hour to {MAX_DAYS} days.")
    return range(start, end)


class _Scan:
    def __init__(self, server: Server, preset: Preset, reading: Reading) -> None:
        self.last_hour: int | None = None  # that has usage
        self._url, self._preset, self._reading = server.url, preset, reading
        self._ranges = Ranges(server, reading)
        self._known: Known = {}

    def samples(self, hours: range) -> Iterator[Samples]:
        preset, options, step = self._preset, self._reading.options, self._reading.step_minutes * 60
        if not (answer := self._query(over_step("max", preset.usage, step), hours, step)):
            return
        self.last_hour = int(max(series.seconds[-1] for series in answer)) // SECONDS_PER_HOUR
        if options.cpu_query:
            check_own_labels(answer, options.id_labels)
        for info in preset.infos:
            described = self._query(info_query(info, options.selector), hours)
            for series in sorted(described, key=lambda series: series.seconds[-1]):
                self._known[info.key(series.labels)] = series.labels
        usage = [(self._identity(series.labels), series) for series in answer]
        divisors = {"percent": 100, "hundredths": 10_000, "mhz": options.core_mhz}
        yield self._samples(usage, "cpu_peak", divisors.get(preset.unit) or 1)
        hourly_cores = step == SECONDS_PER_HOUR and options.preset and preset.unit == "cores"
        if hourly_cores and not self._reading.overstated:
            self._measure_overstatement(answer, hours)
        for measure, query, divisor in (
            ("vcpus", preset.vcpus, 1),
            ("memory_gb", preset.memory_bytes, BYTES_PER_GIB),
        ):
            facts = self._query(over_step("max", query), hours) if query else []
            if sizes := self._beside(usage, facts, own_query=query == options.vcpus_query):
                yield self._samples(sizes, measure, divisor)
        if preset.last_seen and (seen := self._beside(usage, self._query(preset.last_seen, hours))):
            yield self._hosts(seen)
        if preset.containers and (
            minutes := self._beside(usage, self._query(over_step("count", preset.usage), hours))
        ):
            yield self._samples(_replicas(minutes, hours), "replicas", 1)

    def guests(self, hour: int) -> Iterator[Guest]:
        """Every guest that the exporter listed in that hour, where it last saw it."""
        preset, hours = self._preset, range(hour, hour + 1)

        if not preset.listed:
            return
        seen = sorted(self._query(over_step("max", preset.listed), hours), key=lambda each: each.values[-1])
        listed = [(self._identity(series.labels), series) for series in seen]

        def latest(query: str | None) -> dict[Identity, float]:
            facts = self._beside(listed, self._query(over_step("last", query), hours)) if query else []
            return {identity: float(fact.values[-1]) for identity, fact in facts if len(fact.values)}

        running, unmovable = latest(preset.running), latest(preset.unmovable)
        vcpus, memory = latest(preset.vcpus), latest(preset.memory_bytes)
        for identity, series in listed:
            state = "running" if running.get(identity, 1) > 0 else "stopped"
            yield Guest(
                name=identity.vm_id,
                cluster=identity.cluster or "",
                place=identity.place or "",
                host=identity.host or "",
                hour=hour,
                state="template" if series.labels.get("template") == "1" else state,
                movable=not unmovable.get(identity),
                vcpus=vcpus.get(identity, 0),
                memory_gb=memory.get(identity, 0) / BYTES_PER_GIB,
                unique_id=identity.unique_id or "",
            )

    def _measure_overstatement(self, peaks: list[Series], hours: range) -> None:
        """On one day, since the server must add up every series."""
        answer = self._query(over_step("max", f"sum({self._preset.usage})"), hours)
        summed, load = (sum(np.nansum(series.values) for series in each) for each in (peaks, answer))
        if len(peaks) > 1 and 0 < load < np.inf:
            self._reading.overstated = (
                f"Summed hourly peaks overstate the load at {self._reading.options.rate_minutes} minutes by "
                f"{abs(summed / load - 1):.0%}, measured on one day; --step_minutes=5 keeps finer samples."
            )

    def _query(self, query: str, hours: range, step: int = SECONDS_PER_HOUR) -> list[Series]:
        answer = self._ranges.query(query, hours, step)
        return (
            [one._replace(labels=as_exported(one.labels)) for one in answer] if self._preset.keys else answer
        )

    def _identity(self, labels: Labels) -> Identity:
        if not all(name in labels for name in self._preset.keys):
            raise InputError(
                f"{self._url}: {self._preset.metric} lacks one of the labels {self._preset.keys}; "
                "narrow it with --selector, or use --cpu_query with --id_labels."
            )
        identity = self._preset.identify(labels, self._known)
        if self._preset.containers and (kind := identity.vm_id.split("/")[1]).startswith("Replica"):
            self._reading.warn(
                f"A {kind} has no owner in {OWNERS[kind].metric}, so a rollout may restart its history."
            )
        if identity.unique_id is None:
            return identity
        full_name = f"{identity.vm_id} ({identity.unique_id})"
        self._reading.short_names[full_name] = (identity.vm_id,)
        self._reading.unique_ids[full_name] = identity.unique_id
        return identity._replace(vm_id=full_name, place=None)

    def _beside(self, usage: _Named, facts: list[Series], own_query: bool = False) -> _Named:
        """Each fact under the name of the series that it describes, in the hours when that has usage."""
        preset = self._preset

        def key(labels: Labels) -> tuple[str | None, ...]:
            return tuple(map(labels.get, preset.keys)) or (preset.identify(labels, self._known).vm_id,)

        def fits(used: Series, fact: Series, label: str) -> bool:
            """A label that one of the two lacks does not part them."""
            return len({used.labels.get(label), fact.labels.get(label)} - {None}) < 2

        facts_by_key, place = collections.defaultdict(list), preset.place or "cluster"
        places = {used.labels.get(place) for _, used in usage}
        for fact in facts:
            facts_by_key[key(fact.labels)].append(fact)
        named = []
        for identity, used in usage:
            hours = used.seconds // SECONDS_PER_HOUR * SECONDS_PER_HOUR
            facts = [fact for fact in facts_by_key[key(used.labels)] if fits(used, fact, "cluster")]
            # The user's query may read another exporter, which runs at a place of its own.
            foreign = [fact for fact in facts if own_query and fact.labels.get(place) not in places]
            for fact in [fact for fact in facts if fits(used, fact, place)] or foreign:
                running = hours.take(hours.searchsorted(fact.seconds), mode="clip") == fact.seconds
                named.append((identity, Series(fact.labels, fact.seconds[running], fact.values[running])))
        return named

    def _hosts(self, seen: _Named) -> Samples:
        """Stamped with the time of the scrape, since in the hour of a migration both hosts have usage."""
        stamped = []
        for identity, (labels, hours, scraped) in seen:
            seconds = np.clip(scraped, hours, hours + SECONDS_PER_HOUR - 1).astype(np.int64)
            host = self._preset.identify(labels, self._known).host
            stamped.append((identity._replace(host=host), Series(labels, seconds, scraped)))
        return self._samples(stamped, "", 1)._replace(measures={})

    def _samples(self, named: _Named, measure: str, divisor: float) -> Samples:
        identities, answer = zip(*named, strict=True)
        owners = np.repeat(np.arange(len(answer)), [len(series.seconds) for series in answer])
        vm_id, place, *labels = (
            texts([getattr(identity, name) for identity in identities]).take(owners)
            for name in ("vm_id", "place", *LABELS)
        )
        values = np.concatenate([series.values for series in answer]) / divisor
        valid = (values >= 0) & (values < np.finfo(np.float32).max)
        if measure == "cpu_peak":
            self._reading.drop("NaN, infinite or negative", (~valid).sum())
        seconds = np.concatenate([series.seconds for series in answer])
        measures = {measure: np.where(valid, values, 0).astype(np.float32)}
        return Samples(vm_id, seconds, measures, dict(zip(LABELS, labels, strict=True)), place).where(valid)


def _replicas(minutes: _Named, hours: range) -> _Named:
    """The mean number of running pods in each hour, so that a rollout does not count twice."""
    totals: dict[Identity, np.ndarray] = collections.defaultdict(lambda: np.zeros(len(hours)))
    for identity, series in minutes:
        totals[identity][series.seconds // SECONDS_PER_HOUR - hours.start] += series.values
    seconds = np.array(hours) * SECONDS_PER_HOUR
    return [
        (identity, Series({}, seconds[total > 0], np.round(total[total > 0] / 60).clip(1)))
        for identity, total in totals.items()
    ]


def _explained_silence(server: Server, preset: Preset, hours: range, reading: Reading) -> InputError:
    start, end = hours.start * SECONDS_PER_HOUR, hours.stop * SECONDS_PER_HOUR

    def labels_of(metric: str, match: str = "") -> list[str]:
        names = server.get("labels", {"match[]": f"{metric}{{{match}}}", "start": start, "end": end})[0]
        return [name for name in names or () if name != "__name__"]

    if not preset.metric:
        cause = "Try it in the server's own page, and check --since and --until."
    elif not (labels := labels_of(preset.metric)):
        cause = f"It has no metric {preset.metric} in that span; check --since, --until and the exporter."
        if others := [name for name, other in PRESETS.items() if labels_of(other.metric)]:
            cause += f" It has data for --preset={others[0]}."
    elif not labels_of(preset.metric, matchers(reading.options.selector)):
        cause = f"The metric exists, but --selector matches none of its series, whose labels are {labels}."
    else:
        cause = (
            f"The metric exists, with the labels {labels}. Check that the VMs ran in that span, and that "
            f"--rate_minutes={reading.options.rate_minutes} covers at least four scrapes."
        )
    return InputError(
        f"{server.url} has no data from {clock(start)} to {clock(end)} UTC for {preset.usage!r}. {cause}"
    )
