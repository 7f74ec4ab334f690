"""What every reader yields, and the record that it keeps while it reads."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from protorail_jax.core.notices import Cause, Notice
from protorail_jax.telemetry.guests import Guest
from protorail_jax.telemetry.options import STEPS, DataOptions

MEASURES = (
    "cpu_peak",
    "vcpus",
    "memory_gb",
    "mem_peak",
    "net_kbps",
    "replicas",
    "mean_minutes",
    "mem_active",
)
LABELS = ("service", "cluster", "host")
SECONDS_PER_HOUR = 3600
BYTES_PER_GIB = 2**30
BATCH_ROWS = 1 << 19
UNKNOWN = np.float32(-1)  # below every real value, so that a maximum ignores it
# Hypervisors report up to about twice a VM's size. Beyond this share, the unit is probably wrong.
PLAUSIBLE_PEAK = 3.0
FINE_MINUTES = 15  # a mean over more than this hides the peaks that make a host hot


class Samples(NamedTuple):
    """A batch of N rows, in any order and at any resolution."""

    vm_id: pa.DictionaryArray  # [N] text, never null
    seconds: np.ndarray  # [N] int64, since 1970 UTC
    measures: dict[str, np.ndarray]  # some of MEASURES, [N] float32; NaN is unknown
    labels: dict[str, pa.DictionaryArray]  # some of LABELS, [N] text; null is unknown
    place: pa.DictionaryArray | None = None  # [N] text; a host or server, within which a name is unique

    def where(self, keep: np.ndarray) -> "Samples":
        if keep.all():
            return self
        return Samples(
            self.vm_id.filter(keep),
            self.seconds[keep],
            {name: values[keep] for name, values in self.measures.items()},
            {name: values.filter(keep) for name, values in self.labels.items()},
            None if self.place is None else self.place.filter(keep),
        )


@dataclasses.dataclass
class Reading:
    """One load in progress: the user's settings, and what the readers have found out."""

    options: DataOptions
    rows: int = 0  # that were used
    lost: int = 0  # rows dropped for a fault
    layouts: set[str] = dataclasses.field(default_factory=set)
    dropped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first_dropped: dict[str, str] = dataclasses.field(default_factory=dict)  # reason -> place
    notes: dict[str, None] = dataclasses.field(default_factory=dict)  # as an ordered set
    notices: dict[Notice, None] = dataclasses.field(default_factory=dict)
    # For VMs read under a full name: shorter ones, of which the first that no other VM has is used.
    short_names: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    unique_ids: dict[str, str] = dataclasses.field(default_factory=dict)  # full name -> the platform's id
    certain: set[str] = dataclasses.field(default_factory=set)  # full names that no two VMs can have
    # Names that a first reading found on several VMs -> "file" or "host", whichever tells them apart.
    shared: dict[str, str] = dataclasses.field(default_factory=dict)
    file: str = ""  # or sheet, that is being read
    files_name_vms: bool = False  # in a folder, a table that names no VM is named by its file
    one_vm_a_file: bool = False  # so two files with the same hours are not two parts of one table
    repeats_are_normal: bool = False  # as a workload's replicas are
    inventories: list[pa.Table] = dataclasses.field(default_factory=list)  # that came with the data
    leaves_out_unsized: bool = False  # VMs without a size are no error, since the user cannot edit the source
    containers: bool = False  # which need have no size
    in_cores: bool | None = None  # cpu_peak holds cores until the sizes are known
    core_mhz: float | None = None  # by which usage in MHz became cores
    guests: list[Guest] = dataclasses.field(default_factory=list)
    any_peak_is_plausible: bool = False
    synthetic: bool = False
    rate_minutes: int = 0  # over which the source averaged a counter
    means: bool = False  # each sample is a mean over the time to the next, and not a peak
    overstated: str | None = None  # as in the audit, from a source that can measure it itself

    @property
    def step_minutes(self) -> int:
        """What to ask of a source that can give any step."""
        return self.options.step_minutes or STEPS[0]

    def drop(self, reason: str, rows: int, place: str | None = None, *, expected: bool = False) -> None:
        if rows:
            self.lost += 0 if expected else int(rows)
            self.dropped[reason] += int(rows)
            if place:
                self.first_dropped.setdefault(reason, place)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def warn(self, text: str, cause: Cause | None = None) -> None:
        """With a `cause` if what is computed from this data may be wrong."""
        self.notices[Notice(text, cause)] = None


def repeated(text: str, rows: int) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), pa.array([text], pa.string()))


def clock(seconds: int) -> str:
    """A time as messages show it."""
    return str(np.datetime64(int(seconds), "s").astype("datetime64[m]")).replace("T", " ")


def texts(each: Sequence[str | None]) -> pa.DictionaryArray:
    return pa.array(each, pa.string()).dictionary_encode()
