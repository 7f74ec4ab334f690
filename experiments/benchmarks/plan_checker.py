"""A plain check of a plan against the user's tables. It imports nothing of the planner, and counts in MHz."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

THREAD_GAIN, HOT_LINE = 0.25, 0.85
MOST_TRIALS = 20_000  # of the search for restarts, after one loss
Where = dict[str, str]  # each VM's host


class Checker:
    """`inventory` and `hosts` are as for `plan`, with one group in a cell. A stopped VM never ran."""

    def __init__(self, inventory: pd.DataFrame, hosts: pd.DataFrame, headroom: float = 0.1) -> None:
        self.vms: dict[str, Any] = inventory.set_index("vm_id").to_dict("index")
        self.hosts: dict[str, Any] = hosts.set_index("host").to_dict("index")
        self.headroom = headroom

    def mhz(self, host: str) -> float:
        return self.hosts[host].get("core_mhz", 1000)

    def capacity(self, host: str) -> float:
        threads = self.hosts[host].get("threads_per_core", 1)
        return self.hosts[host]["cores"] * (1 + THREAD_GAIN * (threads - 1)) * self.mhz(host)

    def runs(self, vm: str) -> bool:
        return self.vms[vm].get("state") != "stopped"

    def use(self, telemetry: pd.DataFrame, slot_minutes: int = 60) -> dict[str, np.ndarray]:
        """Each VM's [hours, slots] MHz, as measured on its host of the inventory. A missing row is no use."""
        minutes = (telemetry["timestamp"] - telemetry["timestamp"].min().floor("h")) // pd.Timedelta("1min")
        rows = pd.Index(self.vms).get_indexer(telemetry["vm_id"])
        cores = np.zeros((len(self.vms) + 1, minutes.max() // 60 + 1, 60 // slot_minutes))
        used = (telemetry["cpu_peak"].clip(0, 1) * telemetry["vcpus"]).to_numpy(float)
        np.fmax.at(cores, (rows, minutes // 60, minutes % 60 // slot_minutes), used)
        return {vm: cores[row] * self.mhz(own["host"]) for row, (vm, own) in enumerate(self.vms.items())}

    def shares(self, where: Where, use: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The [hours] peaks of each host that runs a VM, as shares of its capacity."""
        loads: dict[str, Any] = collections.defaultdict(float)
        for vm in filter(self.runs, where):
            loads[where[vm]] = loads[where[vm]] + use[vm]
        return {host: load.max(axis=1) / self.capacity(host) for host, load in loads.items()}

    def hot_rate(self, where: Where, use: dict[str, np.ndarray], line: float = HOT_LINE) -> float:
        return float(np.mean([shares > line + 1e-6 for shares in self.shares(where, use).values()]))

    def can_join(self, vm: str, host: str, others: Iterable[str], headroom: float) -> bool:
        own, there, others = self.vms[vm], self.hosts[host], [other for other in others if other != vm]
        running = [self.vms[each] for each in (vm, *others) if self.runs(each)]
        return (
            there.get("maintenance") != "yes"
            and there.get("state", "up") == "up"
            and host in (own.get("allowed_hosts") or host).split(";")
            and (own["vcpus"] <= there["cores"] * there.get("threads_per_core", 1) or not self.runs(vm))
            and sum(each["memory_gb"] for each in running) <= (1 - headroom) * there["memory_gb"] + 1e-6
            and sum(each.get("reserved_mhz", 0) for each in running) <= there["cores"] * self.mhz(host) + 1e-6
            and not any(
                self.vms[other].get("anti_affinity") == (own.get("anti_affinity") or 0) for other in others
            )
        )

    def split_groups(self, where: Where) -> set[str]:
        homes = {(own["affinity"], where[vm]) for vm, own in self.vms.items() if own.get("affinity")}
        return {
            group for group, count in collections.Counter(group for group, _ in homes).items() if count > 1
        }

    def steps(self, moves: pd.DataFrame) -> Iterator[Where]:
        """Replays the moves, and yields the placement after each. Fails on one that breaks a rule."""
        where = {vm: own["host"] for vm, own in self.vms.items()}
        assert list(moves["step"]) == list(range(1, len(moves) + 1))
        for _, run in itertools.groupby(
            moves.to_dict("records"), lambda move: self.vms[move["vm_id"]].get("affinity")
        ):
            split = self.split_groups(where)
            for move in run:
                vm, origin, target = move["vm_id"], move["from_host"], move["to_host"]
                assert where[vm] == origin != target and move["reason"], move
                assert self.vms[vm].get("movable") != "no", move
                assert all(
                    self.hosts[origin].get(name) == self.hosts[target].get(name)
                    for name in ("cluster", "zone")
                ), move
                assert self.can_join(
                    vm, target, (each for each in where if where[each] == target), self.headroom
                ), move
                where[vm] = target
                yield where
            assert self.split_groups(where) <= split

    def keeps_the_rules(self, where: Where) -> bool:
        on = {host: [vm for vm in where if where[vm] == host] for host in self.hosts}
        fits = (
            self.can_join(vm, host, on[host], self.headroom) or not self.runs(vm)
            for vm, host in where.items()
        )
        return all(fits) and not self.split_groups(where)

    def losses(self, kept: Iterable[str], spare: int) -> Iterator[list[str]]:
        """The survivors of each loss of `spare` hosts in one cluster, with the lost hosts first."""
        clusters = collections.defaultdict(list)
        for host in kept:
            clusters[self.hosts[host].get("cluster"), self.hosts[host].get("zone")].append(host)
        for own in clusters.values():
            for lost in itertools.combinations(own, spare):
                yield [*lost, *(host for host in own if host not in lost)]

    def restarted(
        self, where: Where, lost: list[str], survivors: list[str], use: dict[str, np.ndarray], most: float
    ) -> Where | None:
        """The survivors' VMs after restarts that overload them in at most the share `most` of their hours.

        A depth-first search, which sends each VM to the coolest host first. None if it finds none.
        """
        on = {
            host: [vm for vm in where if where[vm] == host and self.runs(vm)] for host in (*lost, *survivors)
        }
        units, nothing = collections.defaultdict(list), 0 * next(iter(use.values()))
        for vm in (vm for host in lost for vm in on[host]):
            units[self.vms[vm].get("affinity") or vm].append(vm)
        waiting = sorted(units.values(), key=lambda unit: -sum(use[vm].max() for vm in unit))
        load, trials = (
            {host: sum((use[vm] for vm in on[host]), nothing) for host in survivors},
            itertools.count(),
        )

        def over(host: str, more: Any = 0) -> tuple[int, float]:
            shares = (load[host] + more).max(axis=1) / self.capacity(host)
            return int((shares > 1 + 1e-6).sum()), float((shares**8).sum())

        def place(index: int) -> bool:
            now = {host: over(host) for host in survivors}
            if sum(hours for hours, _ in now.values()) > most * len(nothing) * len(survivors):
                return False
            if index == len(waiting) or next(trials) > MOST_TRIALS:
                return index == len(waiting)
            unit = waiting[index]
            more = sum(use[vm] for vm in unit)
            fitting = [
                host for host in survivors if all(self.can_join(vm, host, on[host] + unit, 0) for vm in unit)
            ]
            for host in sorted(fitting, key=lambda host: tuple(np.subtract(over(host, more), now[host]))):
                before = on[host], load[host]
                on[host], load[host] = on[host] + unit, load[host] + more
                if place(index + 1):
                    return True
                on[host], load[host] = before
            return False

        return {vm: host for host in survivors for vm in on[host]} if place(0) else None
