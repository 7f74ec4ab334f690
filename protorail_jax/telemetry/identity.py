"""The one rule for which series are the same VM, whatever their source.

A series is a name in one cluster and at one place: a host, a server or a file. Series of one name are one VM
if they take turns, as in a migration, or agree, as a double scrape does. If they run side by side they are
different VMs, and get longer ids.
"""

import collections
import difflib
import itertools
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from protorail_jax.core.text import counted
from protorail_jax.telemetry.samples import Reading, Samples, repeated
from protorail_jax.telemetry.sources import stem

_SEPARATOR = "\0"
_HANDOVER_HOURS = 2  # a migration shows at both ends for minutes, which may span the turn of an hour
_SHUFFLE_HOURS = 6  # while a cluster's hosts are drained in turn, a VM may move every hour
_AGREEMENT = 0.02


class SeriesKey(NamedTuple):
    """What tells one stream of samples from another."""

    name: str
    cluster: str = ""
    place: str = ""


class MergedSeries(NamedTuple):
    """The series that are one VM."""

    vm_id: str
    series: SeriesKey  # its first
    rows: tuple[int, ...]  # of all its series


def keys(samples: Samples, reading: Reading) -> pa.DictionaryArray:
    """[N] each row's series as text, which `series_of` reads."""
    parts = [samples.vm_id, samples.labels.get("cluster"), _place(samples, reading)]
    if parts[1] is None and parts[2] is None:
        return samples.vm_id
    codes = np.zeros(len(samples.seconds), np.int64)
    for part in parts:
        if part is not None:
            codes = (
                codes * (len(part.dictionary) + 1) + part.indices.fill_null(len(part.dictionary)).to_numpy()
            )
    distinct = pa.array(codes).dictionary_encode()
    examples = np.empty(len(distinct.dictionary), np.int64)
    examples[distinct.indices.to_numpy()] = np.arange(len(codes))
    words = ["" if part is None else part.take(examples).dictionary_decode().fill_null("") for part in parts]
    joined = pc.utf8_rtrim(pc.binary_join_element_wise(*words, _SEPARATOR), _SEPARATOR)
    return pa.DictionaryArray.from_arrays(distinct.indices, joined)


def series_of(key: str) -> SeriesKey:
    return SeriesKey(*key.split(_SEPARATOR, 2))


def _place(samples: Samples, reading: Reading) -> pa.DictionaryArray | None:
    """Files and hosts count only for names that need them, since each series takes a row of memory."""
    if not reading.shared:
        return samples.place
    rows = len(samples.seconds)
    place = (repeated("", rows) if samples.place is None else samples.place).dictionary_decode()
    kinds = np.array([reading.shared.get(name, "") for name in samples.vm_id.dictionary.to_pylist()])
    for kind, where in (("file", repeated(reading.file, rows)), ("host", samples.labels.get("host"))):
        if where is not None:
            place = pc.if_else(
                (kinds == kind)[samples.vm_id.indices.to_numpy()], where.dictionary_decode(), place
            )
    return place.dictionary_encode()


def vms_of(
    series: list[SeriesKey], usage: np.ndarray, vcpus: np.ndarray | None, reading: Reading
) -> list[MergedSeries]:
    """`usage` and `vcpus` are [S, T], and negative where unknown. Series without usage belong to no VM."""
    sizes = np.broadcast_to(np.float32(-1), usage.shape) if vcpus is None else vcpus
    used = np.flatnonzero(usage.max(axis=1) >= 0).tolist()
    if not reading.short_names and len({each.name for each in series}) == len(series):
        return [MergedSeries(series[row].name, series[row], (row,)) for row in used]
    rows_by_name = collections.defaultdict(list)
    for row in used:
        rows_by_name[series[row].name].append(row)
    groups, choices = [], []
    for name, rows in rows_by_name.items():
        apart = [rows] if len(rows) == 1 else _grouped(rows, series, usage, sizes)
        short = (*reading.short_names.get(name, ()), name)
        groups += apart
        choices += [short] if len(apart) == 1 else _qualified([series[group[0]] for group in apart], short)
    ids = unique(choices)
    if longer := [vm_id for vm_id, names in zip(ids, choices, strict=True) if vm_id != names[0]]:
        reading.warn(f"{len(longer):,} VMs share a name, and have longer ids, such as {longer[0]!r}.")
    if joined := [vm_id for vm_id, group in zip(ids, groups, strict=True) if len(group) > 1]:
        reading.note(
            f"Moved, or seen twice, and read as one: {counted(len(joined), 'VM')}, such as {joined[0]!r}"
        )
    return [
        MergedSeries(vm_id, series[group[0]], tuple(group)) for vm_id, group in zip(ids, groups, strict=True)
    ]


def unique(choices: list[tuple[str, ...]]) -> list[str]:
    """For each VM, the first of its names that no other VM has among its own, or else its last, numbered."""
    users = collections.Counter(itertools.chain.from_iterable(map(set, choices)))
    ids, times = [], collections.Counter[str]()
    for names in choices:
        vm_id = next((name for name in names if users[name] == 1), names[-1])
        times[vm_id] += 1
        ids.append(vm_id if times[vm_id] == 1 else f"{vm_id} ({times[vm_id]})")
    return ids


def _qualified(rivals: list[SeriesKey], short: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The shared name, then ever longer ones."""
    choices = []
    for _, cluster, place in rivals:
        folder = PurePosixPath(place).parent.name
        scopes = [cluster, folder, stem(place), f"{cluster or folder}/{stem(place)}".strip("/"), place]
        choices.append((*short, *(f"{scope}/{short[0]}" for scope in scopes if scope)))
    return choices


def _grouped(
    rows: list[int], series: list[SeriesKey], usage: np.ndarray, sizes: np.ndarray
) -> list[list[int]]:
    """Oldest first, a series continues the VM that it is no rival of; among several, the nearest by name."""

    def continues(row: int, group: list[int]) -> bool:
        clusters = series[group[-1]].cluster, series[row].cluster
        used, sized = (np.stack([values[group].max(axis=0), values[row]]) for values in (usage, sizes))
        return not _differ(used, sized, in_two_clusters=all(clusters) and clusters[0] != clusters[1])

    def nearness(row: int, group: list[int]) -> float:
        new, old = ("/".join(series[each][1:]) for each in (row, group[-1]))
        return sum(block.size for block in difflib.SequenceMatcher(None, new, old).get_matching_blocks())

    groups: list[list[int]] = []
    for row in sorted(rows, key=lambda row: (int((usage[row] >= 0).argmax()), series[row])):
        free = [group for group in groups if continues(row, group)]
        if len(free) > 1:
            nearest = max(nearness(row, group) for group in free)
            free = [group for group in free if nearness(row, group) == nearest]
        if len(free) == 1:
            free[0].append(row)
        else:
            groups.append([row])
    return groups


def _differ(usage: np.ndarray, sizes: np.ndarray, in_two_clusters: bool) -> bool:
    """Whether two [2, T] series, the older first, are of different VMs."""
    live = usage >= 0
    both, either = live[0] & live[1], live[0] | live[1]
    resized = (sizes.min(axis=0) > 0) & (sizes[0] != sizes[1])
    if not both.any():  # a VM that moves to another cluster keeps its size
        old, new = (set(size[size > 0].tolist()) for size in sizes)
        return in_two_clusters and bool(old and new) and old.isdisjoint(new)
    repeats = both & ~resized & (usage[0] == usage[1])
    if both.sum() < either.sum() and repeats.sum() > both.sum() / 2 and len(np.unique(usage[0, repeats])) > 2:
        return False  # exports that overlap, each with the cluster of its day
    longest = max(len(list(run)) for shared, run in itertools.groupby(both[either].tolist()) if shared)
    within = both.sum() == live.sum(axis=1).min()
    allowed = _HANDOVER_HOURS if in_two_clusters or resized[both].any() else _SHUFFLE_HOURS
    side_by_side = longest > allowed or both.sum() == either.sum() or (within and resized[both].all())
    top = usage.max(axis=0)
    unlike = both & (resized | (np.ptp(usage, axis=0) > _AGREEMENT * top))
    return bool(side_by_side and (in_two_clusters or unlike.sum() > (unlike | both & (top > 0)).sum() / 2))
