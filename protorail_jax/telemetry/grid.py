"""Folds a stream of samples into hourly peaks, so that memory follows VM-hours and not rows."""

import statistics

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_WEEK, last_live
from protorail_jax.core.text import counted
from protorail_jax.telemetry import guests, identity, slots
from protorail_jax.telemetry.conflicts import HOSTS, WITNESSES, Conflicts
from protorail_jax.telemetry.hourly import HOST_CODE, Hourly
from protorail_jax.telemetry.samples import SECONDS_PER_HOUR, UNKNOWN, Reading, Samples, clock

MAX_DAYS = 731
MAX_VM_HOURS = 250_000_000

_MORE_VMS = 0.125  # spare room, as a share of what there is
_CODE_BITS = 24
_NO_LABEL = np.iinfo(np.int64).min
_WATCHED_VMS, _WATCHED_ROWS = 16, 200_000  # whose sample times show the resolution
_VM_APART = 1 << 40


class _Names:
    """Numbers names in the order of their first use."""

    def __init__(self) -> None:
        self.known = pa.array([], pa.string())

    def codes(self, names: pa.DictionaryArray) -> np.ndarray:
        indices = names.indices.to_numpy().astype(np.intp)
        used = np.flatnonzero(np.bincount(indices))
        texts = names.dictionary.take(used)
        found = pc.index_in(texts, self.known)
        lookup = np.zeros(len(names.dictionary), np.int64)
        lookup[used] = found.fill_null(-1).to_numpy()
        if found.null_count:
            new = texts.filter(found.is_null()).dictionary_encode()
            lookup[lookup < 0] = len(self.known) + new.indices.to_numpy()
            self.known = pa.concat_arrays([self.known, new.dictionary])
        return lookup.take(indices)


class Grid:
    """The running maximum of each measure by series and hour, and each series' latest labels."""

    def __init__(self, source: str, reading: Reading) -> None:
        self._source, self._reading = source, reading
        self._vms = _Names()
        self._earliest: tuple[int, str] | None = None  # seconds and VM
        self._latest: tuple[int, str] | None = None
        self._origin = 0  # the hour of column 0
        self._shape = (0, 0)
        self._measures: dict[str, np.ndarray] = {}
        self._labels: dict[str, tuple[_Names, np.ndarray]] = {}
        self._watched = np.empty(0, np.int64)  # seconds, _VM_APART for each VM
        self._spool = slots.Spool(every=reading.step_minutes < 60)
        self._conflicts = Conflicts(reading)
        self.vms: dict[str, identity.MergedSeries] = {}  # by id, once finished

    def add(self, samples: Samples) -> None:
        if not len(samples.seconds):
            return
        vms = self._vms.codes(identity.keys(samples, self._reading))
        self._make_room(*self._checked_span(samples))
        cells = vms * self._shape[1] + (samples.seconds // SECONDS_PER_HOUR - self._origin)
        if "cpu_peak" in samples.measures and not self._reading.repeats_are_normal:
            self._conflicts.add(samples, cells, self._shape, self._measures)
        for name, values in samples.measures.items():
            if np.isnan(highest := values.max()):
                values = np.fmax(values, UNKNOWN)
                highest = values.max()
            if highest >= 0:
                if name not in self._measures:
                    self._measures[name] = np.full(self._shape, UNKNOWN)
                np.maximum.at(self._measures[name].reshape(-1), cells, values)
        for name, labels in samples.labels.items():
            self._add_labels(name, labels, vms, samples.seconds, cells)
        if "cpu_peak" in samples.measures:
            self._spool.add(vms, samples.seconds, samples.measures["cpu_peak"], len(self._vms.known))
        if "cpu_peak" in samples.measures and len(self._watched) < _WATCHED_ROWS:
            watched = np.flatnonzero(vms < _WATCHED_VMS)
            self._watched = np.r_[self._watched, vms[watched] * _VM_APART + samples.seconds[watched]]

    def step_seconds(self, last_hours: int = MAX_DAYS * 24) -> int | None:
        """The usual time between a VM's samples in the data's `last_hours`, judged from the first VMs."""
        seconds = (self._watched + _VM_APART // 2) % _VM_APART
        steps = np.diff(
            np.sort(self._watched[seconds >= seconds.max(initial=0) - last_hours * SECONDS_PER_HOUR])
        )
        steps = steps[(steps > 0) & (steps < _VM_APART // 2)]
        return int(statistics.median_low(steps.tolist())) if len(steps) else None

    def shared_names(self) -> dict[str, str]:
        """Names that seem to stand for several VMs, each with what may tell them apart."""
        if self._reading.repeats_are_normal or not (self._reading.file or "host" in self._labels):
            return {}
        suspects = self._conflicts.suspects((self._measures["cpu_peak"] >= 0).sum(axis=1))
        return {
            identity.series_of(key).name: kind
            for kind, rows in suspects.items()
            if kind == "file" or kind in self._labels
            for key in self._vms.known.take(np.flatnonzero(rows)).to_pylist()
            if not (kind == "file" and identity.series_of(key).name in self._reading.certain)
        }

    def finish(self) -> tuple[Hourly, dict[str, int]]:
        """Hands over the arrays, and the VMs' hours with conflicting rows. A row must have had usage."""
        self._measures.pop(WITNESSES, None)
        self._measures.pop(HOSTS, None)
        series, measures = list(map(identity.series_of, self._vms.known.to_pylist())), self._measures
        if self._reading.file:
            self._warn_of_interleaving(series)
        vms = identity.vms_of(series, measures["cpu_peak"], measures.get("vcpus"), self._reading)
        self.vms, vm_ids = {vm.vm_id: vm for vm in vms}, [""] * len(series)
        stamps = {
            name: np.pad(stamped, (0, len(series) - len(stamped)), constant_values=_NO_LABEL)
            for name, (_, stamped) in self._labels.items()
        }
        for vm_id, _, (first, *others) in vms:
            vm_ids[first] = vm_id
            if others:
                for values in (*measures.values(), *stamps.values()):
                    values[first] = values[[first, *others]].max(axis=0)
                measures["cpu_peak"][others] = UNKNOWN
        labels = {}
        for name, stamped in stamps.items():
            texts = np.array([*self._labels[name][0].known.to_pylist(), ""], object)
            labels[name] = texts[np.where(stamped == _NO_LABEL, -1, stamped & ((1 << _CODE_BITS) - 1))]
        hourly = Hourly(vm_ids, self._origin, measures, labels)
        hourly.trim()
        self._note_hosts(hourly, {series[row]: vm.vm_id for vm in vms for row in vm.rows})
        hours = self._conflicts.hours
        return hourly, {vm.vm_id: int(hours.take(vm.rows).sum()) for vm in vms} if hours.any() else {}

    def _note_hosts(self, hourly: Hourly, vm_of: dict[identity.SeriesKey, str]) -> None:
        if "host" not in hourly.labels:
            return
        hourly.host_names = tuple(self._labels["host"][0].known.to_pylist())
        hosts = dict(zip(hourly.vm_ids, hourly.labels["host"], strict=True))
        # In the hour of a migration a VM is on two hosts. Its last hour is to show the later one.
        codes = {name: code for code, name in enumerate(hourly.host_names)}
        hourly.measures[HOST_CODE][np.arange(len(hosts)), last_live(hourly.live)] = [
            codes.get(host, UNKNOWN) for host in hosts.values()
        ]
        last_hour = hourly.first_hour + hourly.measures[HOST_CODE].shape[1] - 1
        hourly.guests = guests.by_vm_id(self._reading.guests, vm_of, hosts, last_hour)

    def _warn_of_interleaving(self, series: list[identity.SeriesKey]) -> None:
        rows = np.flatnonzero(self._conflicts.interleaved((self._measures["cpu_peak"] >= 0).sum(axis=1)))
        if names := {series[row].name for row in rows} - self._reading.certain:
            self._reading.warn(
                f"Several files fill the same hours of {counted(len(names), 'VM')}, such as {min(names)!r}, "
                "and the highest value is used. If they are of different VMs, add a cluster column.",
                "conflicting_inputs",
            )

    def by_slot(self, hourly: Hourly, step_minutes: int, *, sample: bool) -> tuple[np.ndarray, np.ndarray]:
        """The rows in `hourly` of all VMs or of a `sample`, and their [V, T, N] samples."""
        rows, chosen = np.full(len(self._vms.known), -1), list[int]()
        for index, vm_id in enumerate(hourly.vm_ids):
            if not sample or all(map(self._spool.sampled, self.vms[vm_id].rows)):
                rows.put(self.vms[vm_id].rows, len(chosen))
                chosen.append(index)
        hours = hourly.measures["cpu_peak"].shape[1]
        return np.array(chosen, int), self._spool.fold(rows, hourly.first_hour, hours, step_minutes)

    def _add_labels(
        self, name: str, labels: pa.DictionaryArray, vms: np.ndarray, seconds: np.ndarray, cells: np.ndarray
    ) -> None:
        if labels.null_count == len(labels):
            return
        if labels.null_count:
            known = labels.is_valid().to_numpy(zero_copy_only=False)
            labels, vms, seconds, cells = labels.filter(known), vms[known], seconds[known], cells[known]
        names, stamped = self._labels.get(name) or (_Names(), np.empty(0, np.int64))
        stamped = np.pad(stamped, (0, len(self._vms.known) - len(stamped)), constant_values=_NO_LABEL)
        codes = names.codes(labels)
        if name == "host":
            self._conflicts.add_hosts(cells, codes, self._measures)
            if HOST_CODE not in self._measures:
                self._measures[HOST_CODE] = np.full(self._shape, UNKNOWN)
            np.maximum.at(self._measures[HOST_CODE].reshape(-1), cells, codes.astype(np.float32))
        # With the time in the high bits, the maximum is the latest label.
        np.maximum.at(stamped, vms, seconds << _CODE_BITS | codes)
        self._labels[name] = names, stamped

    def _checked_span(self, samples: Samples) -> tuple[int, int]:
        """The first and the last hour so far. Refuses a grid past the limits before it takes memory."""
        first, last = (
            (int(samples.seconds[row]), samples.vm_id[row].as_py())
            for row in (samples.seconds.argmin(), samples.seconds.argmax())
        )
        self._earliest = first = min(self._earliest or first, first)
        self._latest = last = max(self._latest or last, last)
        first_hour, last_hour = first[0] // SECONDS_PER_HOUR, last[0] // SECONDS_PER_HOUR
        vms, hours = len(self._vms.known), last_hour - first_hour + 1
        span = f"from {clock(first[0])} (VM {first[1]!r}) to {clock(last[0])} (VM {last[1]!r})"
        if hours > MAX_DAYS * 24:
            raise InputError(
                f"{self._source}: the timestamps run {span}, and the limit is {MAX_DAYS} days. "
                "Correct the stray timestamp, or choose a span with --since and --until."
            )
        if vms * hours > MAX_VM_HOURS:
            raise InputError(
                f"{self._source}: {vms:,} VMs over {hours:,} hours, {span}, exceed the limit of "
                f"{MAX_VM_HOURS:,} VM-hours. Read a part with --since, --until or --vm_share."
            )
        return first_hour, last_hour

    def _make_room(self, first_hour: int, last_hour: int) -> None:
        rows, columns = self._shape
        if not columns:
            self._origin = first_hour
        before, after = self._origin - first_hour, last_hour + 1 - self._origin - columns
        spare = min(2 * columns, max(HOURS_PER_WEEK, columns // 4))  # more hours mean a copy, so leap
        before, after = (missing + spare if missing > 0 else 0 for missing in (before, after))
        if before or after:
            for name, values in self._measures.items():
                self._measures[name] = np.pad(values, ((0, 0), (before, after)), constant_values=UNKNOWN)
            self._origin -= before
        vms = len(self._vms.known)
        self._shape = (vms + int(rows * _MORE_VMS) if vms > rows else rows, columns + before + after)
        if vms > rows:
            for values in self._measures.values():
                values.resize(self._shape, refcheck=False)  # in place; no view of it outlives `add`
                values[rows:] = UNKNOWN
