"""The placement rules in plain Python, one VM at a time, for the JAX simulator to agree with."""

import math

import numpy as np

from protorail_jax.simulator.mover import DRAIN_SLACK, RELIEF_RESERVE_HOURS, RELIEF_TOLERANCE


class Cluster:
    def __init__(self, site):
        self.cpu_limit = round(site.admit_share * site.host_cores * 1000)
        self.memory_limit = round(site.host_memory_gb * 1024)
        self.host = {}
        self.cpu, self.memory, self.burst = {}, {}, None

    def on(self, host):
        return sorted(vm for vm, where in self.host.items() if where == host)

    def total(self, amounts, host):
        return sum(amounts[vm] for vm in self.on(host))

    def in_use(self):
        return sorted(set(self.host.values()))

    def choose(self, vm, opened=0, barred=None):
        costs = {}
        for host in sorted({*self.in_use(), *range(opened)} - {barred}):
            left = self.cpu_limit - self.total(self.cpu, host) - self.cpu[vm]
            fits = left >= 0 and self.total(self.memory, host) + self.memory[vm] <= self.memory_limit
            if fits or not self.on(host):
                together = (int(self.burst[vm] @ self.burst[other]) for other in self.on(host))
                costs[host] = left if self.burst is None else sum(together)
        if costs:
            return min(costs, key=costs.get)
        return next(host for host in range(10**6) if host not in self.in_use() and host != barred)

    def least_that_covers(self, amounts, host, excess):
        covering = [vm for vm in self.on(host) if amounts[vm] >= excess]
        return min(covering, key=amounts.get) if covering else max(self.on(host), key=amounts.get)

    def evict(self):
        moves = 0
        while full := [h for h in self.in_use() if self.total(self.memory, h) > self.memory_limit]:
            vm = self.least_that_covers(
                self.memory, full[0], self.total(self.memory, full[0]) - self.memory_limit
            )
            self.host[vm] = self.choose(vm, barred=full[0])
            moves += 1
        return moves

    def move_one(self, largest, may_drain):
        room = {host: self.cpu_limit - self.total(self.cpu, host) for host in self.in_use()}
        source = min((host for host in room if len(self.on(host)) > 1), key=room.get, default=None)
        if source is not None and -room[source] > int(RELIEF_TOLERANCE * self.cpu_limit):
            vm = self.least_that_covers(self.cpu, source, -room[source])
            self.host[vm] = self.choose(vm, barred=source)
            return True
        spare_cpu = sum(room.values()) >= self.cpu_limit + int(DRAIN_SLACK * self.cpu_limit)
        spare_memory = sum(self.memory[vm] for vm in self.host) <= (len(room) - 1) * self.memory_limit
        drainable = [h for h in room if any(largest.get(h, 0) <= room[other] for other in room if other != h)]
        if not (may_drain and spare_cpu and spare_memory and drainable):
            return False
        source = min(drainable, key=lambda host: len(self.on(host)))
        vm = min(self.on(source), key=self.cpu.get)
        target = self.choose(vm, barred=source)
        if target in room:
            self.host[vm] = target
        return target in room


def replay(fleet, hours, rates, site, seed, burst=None, priority=None):
    """[T, V] hosts, and a dict of [T] totals."""
    cluster, vms = Cluster(site), len(fleet.live)
    order = np.argsort(np.random.default_rng(seed).random(vms))
    hosts, totals = np.full((len(hours), vms), -1), {"hosts": [], "hot": [], "moves": []}
    rate, budget, period = {}, 0, None
    for t, hour in enumerate(hours):
        live = [vm for vm in order if fleet.live[vm, hour]]
        new_period, period = (
            period != (hour - hours[0]) // site.period_hours,
            (hour - hours[0]) // site.period_hours,
        )
        clear = t == 0 or (site.placement == "repack" and new_period)
        before = {vm: host for vm, host in cluster.host.items() if vm in live}
        requested = {vm: np.float32(round(float(fleet.vcpus[vm, hour]) * 1000)) for vm in live}
        rate = {vm: rates[t, vm] if new_period or vm not in before else rate[vm] for vm in live}
        cluster.host = {} if clear else dict(before)
        cluster.cpu = {vm: math.ceil(rate[vm] * requested[vm]) for vm in live}
        cluster.memory = {vm: math.ceil(fleet.memory_gb[vm, hour] * 1024) for vm in live}
        moves, opened = 0, 0
        if burst is not None:
            cluster.burst = burst[t]
            live.sort(key=lambda vm: -priority[t, vm])
            by_cpu = sum(min(cpu, cluster.cpu_limit) for cpu in cluster.cpu.values()) / cluster.cpu_limit
            opened = clear * math.ceil(max(by_cpu, sum(cluster.memory.values()) / cluster.memory_limit))
        moves += cluster.evict()
        for vm in live:
            if vm not in cluster.host:
                cluster.host[vm] = cluster.choose(vm, opened)
        if site.placement == "sticky":
            hourly = round(site.moves_per_day * 1000 * len(live))  # in 1/24,000 of a move
            budget += hourly
            largest = {host: max(map(cluster.cpu.get, cluster.on(host))) for host in cluster.in_use()}
            allowed, a_day = budget // 24_000, max(hourly // 1000, 1)
            in_hand = min(RELIEF_RESERVE_HOURS * hourly // 24_000, a_day - 1)
            while moves < allowed and cluster.move_one(largest, may_drain=allowed - moves > in_hand):
                moves += 1
            budget = min(budget - moves * 24_000, max(24 * hourly, 24_000))
        if clear:
            moves += sum(cluster.host[vm] != host for vm, host in before.items())
        used = {vm: round(float(fleet.cpu[vm, hour] * requested[vm])) for vm in live}
        line = round(site.hot_threshold * site.host_cores * 1000)
        totals["hosts"].append(len(cluster.in_use()))
        totals["hot"].append(sum(cluster.total(used, host) > line for host in cluster.in_use()))
        totals["moves"].append(moves)
        hosts[t, list(cluster.host)] = list(cluster.host.values())
    return hosts, totals
