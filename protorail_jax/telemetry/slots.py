"""Usage within the hour, in slots of some minutes. What would fill the memory waits in temporary files."""

import math
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.samples import BATCH_ROWS, UNKNOWN

_CELLS_IN_MEMORY = 1 << 25
_SAMPLED_VMS = 128
_RECORD = np.dtype([("vm", np.int32), ("minute", np.int32), ("usage", np.float32)])


def _no_room(error: OSError) -> InputError:
    return InputError(
        f"Fine samples cannot be kept in {tempfile.gettempdir()} ({error.strerror}); "
        "set TMPDIR to a folder with room, or read a part with --since or --vm_share."
    )


def unknown(shape: tuple[int, ...]) -> np.ndarray:
    """A float32 array of UNKNOWN."""
    if math.prod(shape) <= _CELLS_IN_MEMORY:
        return np.full(shape, UNKNOWN)
    try:
        with tempfile.TemporaryFile() as file:
            row = np.full(shape[1:], UNKNOWN).tobytes()
            file.writelines([row] * shape[0])  # a full disk fails here, and not later as a signal
            return np.asarray(np.memmap(file, np.float32, "r+", shape=shape))
    except OSError as error:
        raise _no_room(error) from None


def parts(shape: tuple[int, ...]) -> Iterator[slice]:
    """A few VMs at a time."""
    vms = max(1, BATCH_ROWS // math.prod(shape[1:]))
    return (slice(start, start + vms) for start in range(0, shape[0], vms))


def carried_forward(values: np.ndarray) -> np.ndarray:
    """Along the last axis, each unknown value takes the one before it, or else the first that is known."""
    known = values >= 0
    source = np.where(known, np.arange(values.shape[-1]), known.argmax(-1, keepdims=True))
    return np.take_along_axis(values, np.maximum.accumulate(source, axis=-1), axis=-1)


def filled(slots: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """[V, T, N] slots as read, without gaps and in the unit of the [V, T] peaks, which are their maxima."""
    slots = carried_forward(slots)
    top, peaks = slots.max(axis=-1, keepdims=True), peaks[..., None]
    scaled = slots * np.divide(peaks, top, out=np.ones_like(top), where=top > 0)
    return np.where(slots == top, peaks, np.minimum(scaled, peaks))


class Spool:
    """Holds samples until the fleet's VMs and hours are known: those of `every` VM, or of an even sample."""

    def __init__(self, every: bool) -> None:
        self._every, self._stride = every, 1
        self._file = tempfile.SpooledTemporaryFile(BATCH_ROWS * _RECORD.itemsize)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def sampled(self, vms: Any) -> Any:
        """The stride only doubles, so a VM that is in the sample has always been."""
        return vms & (self._stride - 1) == 0

    def add(self, vms: np.ndarray, seconds: np.ndarray, usage: np.ndarray, fleet_size: int) -> None:
        while fleet_size > self._stride * _SAMPLED_VMS:
            self._stride *= 2
        kept = np.s_[:] if self._every else np.flatnonzero(self.sampled(vms))
        records = np.rec.fromarrays([vms[kept], seconds[kept] // 60, usage[kept]], _RECORD)
        try:
            self._file.write(records.tobytes())
        except OSError as error:
            raise _no_room(error) from None

    def fold(self, rows: np.ndarray, first_hour: int, hours: int, step_minutes: int) -> np.ndarray:
        """[V, T, N] the largest sample in each slot. `rows` gives each VM's row, or -1 to leave it out."""
        slots = unknown((int(rows.max()) + 1, hours, 60 // step_minutes))
        self._file.seek(0)
        while len(records := np.frombuffer(self._file.read(BATCH_ROWS * _RECORD.itemsize), _RECORD)):
            row, slot = rows[records["vm"]], (records["minute"] - first_hour * 60) // step_minutes
            kept = (row >= 0) & (records["usage"] >= 0)
            np.maximum.at(
                slots.reshape(-1), (row * hours * slots.shape[-1] + slot)[kept], records["usage"][kept]
            )
        return slots


def overstatement(slots: np.ndarray, peaks: np.ndarray, vcpus: np.ndarray, step_minutes: int) -> float:
    """By what share the sum of the VMs' peaks over this step exceeds the peak of their sum, hour by hour."""
    minutes = np.arange(0, 60, 60 // slots.shape[-1])
    starts = np.searchsorted(minutes, np.arange(0, 60, step_minutes))
    fine = coarse = np.zeros(())
    for part in parts(slots.shape):
        cores = filled(slots[part], peaks[part]).clip(0, 1) * vcpus[part, :, None]
        fine = fine + cores.sum(axis=0)
        coarse = coarse + np.maximum.reduceat(cores, starts, axis=-1).sum(axis=0)
    return float(coarse.max(axis=-1).sum() / fine.max(axis=-1).sum() - 1) if fine.any() else 0.0
