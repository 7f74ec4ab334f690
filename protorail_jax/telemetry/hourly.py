"""A fleet as it was read, before it becomes a Trace or a tidy table."""

import dataclasses

import numpy as np

from protorail_jax.telemetry import slots
from protorail_jax.telemetry.guests import Guest

HOST_CODE = "host_code"  # among the measures: where each hour was measured, as an index into `host_names`


@dataclasses.dataclass
class Hourly:
    """Hourly peaks as they were read: nothing is clipped."""

    vm_ids: list[str]  # [V], sorted
    first_hour: int  # since 1970 UTC
    measures: dict[str, np.ndarray]  # [V, T] float32, UNKNOWN where there is no value
    labels: dict[str, np.ndarray]  # [V] of str; "" for none
    fine: np.ndarray | None = None  # [V, T, N] usage by slot, with gaps and in the unit it was read in
    listed_as: dict[str, str] = dataclasses.field(default_factory=dict)  # as in Trace
    host_names: tuple[str, ...] = ()
    guests: dict[str, Guest] = dataclasses.field(default_factory=dict)  # as in Trace
    core_mhz: float | None = None  # likewise

    @property
    def live(self) -> np.ndarray:
        return self.measures["cpu_peak"] >= 0

    def usage_by_slot(self, vms: slice) -> np.ndarray:
        """[V, T, N] in the unit of cpu_peak. N is 1 without fine samples."""
        peaks = self.measures["cpu_peak"][vms]
        return peaks[..., None] if self.fine is None else slots.filled(self.fine[vms], peaks)

    def keep(self, vms: np.ndarray, hours: slice) -> None:
        self.vm_ids = [self.vm_ids[vm] for vm in vms]
        self.first_hour += hours.start
        self.labels = {name: labels[vms] for name, labels in self.labels.items()}
        for name in self.measures:  # one at a time: each is large
            self.measures[name] = self.measures[name][vms, hours]
        if (fine := self.fine) is not None:
            self.fine = slots.unknown((len(vms), *fine[0, hours].shape))
            for part in slots.parts(self.fine.shape):
                self.fine[part] = fine[vms[part], hours]

    def trim(self) -> None:
        """Sorts the VMs, and cuts the VMs and the outer hours that have no usage."""
        live = self.live
        vms = sorted(np.flatnonzero(live.any(axis=1)), key=self.vm_ids.__getitem__)
        hours = np.flatnonzero(live.any(axis=0))
        self.keep(np.array(vms), slice(int(hours[0]), int(hours[-1]) + 1))
