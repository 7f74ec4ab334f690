"""The placement rules in plain Python, one VM at a time, for the JAX simulator to agree with."""

import math

import numpy as np

from protorail_jax.simulator.mover import DRAIN_SLACK, RELIEF_RESERVE_HOURS, RELIEF_TOLERANCE


class Cluster:
    def __init__(self, site, hosts):
        self.packer, self.sizes = site.packer, list(zip(*hosts, strict=True))
        self.cpu_limit = [round(site.admit_share * float(cores) * 1000) for cores, _ in self.sizes]
        self.memory_limit = [round(float(memory) * 1024) for _, memory in self.sizes]
        self.host = {}
        self.cpu, self.memory, self.burst = {}, {}, None

    def on(self, host):
        return sorted(vm for vm, where in self.host.items() if where == host)

    def total(self, amounts, host):
        return sum(amounts[vm] for vm in self.on(host))

    def in_use(self):
        return sorted(set(self.host.values()))

    def cost(self, vm, host):
        cpu, memory = (self.total(amounts, host) + amounts[vm] for amounts in (self.cpu, self.memory))
        if self.packer == "spread":
            return sum(int(self.burst[vm] @ self.burst[other]) for other in self.on(host))
        shares = np.float32([cpu, memory]) / np.float32([self.cpu_limit[host], self.memory_limit[host]])
        return {"best_fit": self.cpu_limit[host] - cpu, "worst_fit": shares.sum(), "first_fit": 0}[
            self.packer
        ]

    def fits(self, vm, host):
        alone = not self.on(host) and self.cpu_limit[host] == max(self.cpu_limit)
        has_cpu = alone or self.total(self.cpu, host) + self.cpu[vm] <= self.cpu_limit[host]
        return has_cpu and self.total(self.memory, host) + self.memory[vm] <= self.memory_limit[host]

    def choose(self, vm, opened=0, barred=None):
        in_use = [host for host in sorted({*self.in_use(), *range(opened)} - {barred}) if self.fits(vm, host)]
        if in_use:
            return min(in_use, key=lambda host: self.cost(vm, host))
        return next(host for host in range(len(self.sizes)) if host != barred and self.fits(vm, host))

    def hosts_needed(self):
        def hosts_for(amounts, limits):
            total = sum(min(amount, max(limits)) for amount in amounts.values())
            return next(count for count in range(len(limits)) if sum(limits[:count]) >= total)

        return max(hosts_for(self.cpu, self.cpu_limit), hosts_for(self.memory, self.memory_limit))

    def least_that_covers(self, amounts, host, excess):
        covering = [vm for vm in self.on(host) if amounts[vm] >= excess]
        return min(covering, key=amounts.get) if covering else max(self.on(host), key=amounts.get)

    def evict(self):
        moves = 0
        while full := [h for h in self.in_use() if self.total(self.memory, h) > self.memory_limit[h]]:
            vm = self.least_that_covers(
                self.memory, full[0], self.total(self.memory, full[0]) - self.memory_limit[full[0]]
            )
            self.host[vm] = self.choose(vm, barred=full[0])
            moves += 1
        return moves

    def move_one(self, largest, may_drain):
        room = {host: self.cpu_limit[host] - self.total(self.cpu, host) for host in self.in_use()}
        over = [
            h for h in room if len(self.on(h)) > 1 and -room[h] > int(RELIEF_TOLERANCE * self.cpu_limit[h])
        ]
        if over:
            source = min(over, key=room.get)
            vm = self.least_that_covers(self.cpu, source, -room[source])
            self.host[vm] = self.choose(vm, barred=source)
            return True
        memory = sum(self.memory[vm] for vm in self.host)
        drainable = [
            h
            for h in room
            if sum(room.values()) >= self.cpu_limit[h] + int(DRAIN_SLACK * self.cpu_limit[h])
            and memory <= sum(self.memory_limit[other] for other in room if other != h)
            and any(largest.get(h, 0) <= room[other] for other in room if other != h)
        ]
        if not (may_drain and drainable):
            return False
        source = min(drainable, key=lambda host: len(self.on(host)))
        vm = min(self.on(source), key=self.cpu.get)
        target = self.choose(vm, barred=source)
        if target in room:
            self.host[vm] = target
        return target in room


def replay(fleet, hours, rates, site, seed, burst=None, priority=None, table=None, start=None, order=None):
    """[T, V] hosts, and a dict of [T] totals. Without a `table`, hosts are of the site's size."""
    vms = len(fleet.live)
    cluster = Cluster(site, table or ([site.host_cores] * 2 * vms, [site.host_memory_gb] * 2 * vms))
    cluster.host = {} if start is None else {vm: host for vm, host in enumerate(start) if host >= 0}
    order = np.argsort(np.random.default_rng(seed).random(vms) if order is None else order)
    hosts, totals = np.full((len(hours), vms), -1), {"hosts": [], "hot": [], "moves": []}
    rate, budget, period = {}, 0, None
    for t, hour in enumerate(hours):
        live = [vm for vm in order if fleet.live[vm, hour]]
        new_period, period = (
            period != (hour - hours[0]) // site.period_hours,
            (hour - hours[0]) // site.period_hours,
        )
        clear = (t == 0 and start is None) or (site.placement == "repack" and new_period)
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
        if site.packer in ("spread", "worst_fit"):
            opened = clear * cluster.hosts_needed()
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
        samples = fleet.cpu[:, hour, None] if fleet.fine_cpu is None else fleet.fine_cpu[:, hour]
        used = {vm: np.rint(samples[vm] * requested[vm]) for vm in live}
        line = [round(site.hot_threshold * float(cores) * 1000) for cores, _ in cluster.sizes]
        totals["hosts"].append(len(cluster.in_use()))
        totals["hot"].append(sum(cluster.total(used, host).max() > line[host] for host in cluster.in_use()))
        totals["moves"].append(sum(cluster.host[vm] != host for vm, host in before.items()))
        hosts[t, list(cluster.host)] = list(cluster.host.values())
    return hosts, totals
