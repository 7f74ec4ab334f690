"""A round of maintenance: waves of hosts, each emptied while the others keep the goal.

A wave's VMs go to hosts that have had their turn, where they can, so that most VMs move only once.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from protorail_jax.planner.consolidation import keeping, moving, ordering, search
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout

FEW_WAVES = 10  # that a large cluster aims at


class Wave(NamedTuple):
    hosts: np.ndarray  # [H] out of service in it
    layout: Layout  # of the cluster without them, with the moves from the wave before
    stopped: np.ndarray  # [V] stay on them, and so must be shut down
    failover_holds: bool  # for all the spare hosts of the goal, beside those of the wave
    within_goal: bool


def _without(cluster: Cluster, out: np.ndarray, stopped: np.ndarray) -> Cluster:
    vms = cluster.vms._replace(runs=cluster.vms.runs & ~stopped, movable=cluster.vms.movable & ~stopped)
    return dataclasses.replace(cluster.with_hosts(usable=cluster.hosts.usable & ~out), vms=vms)


def _emptied(cluster: Cluster, out: np.ndarray, done: np.ndarray) -> Layout:
    layout = Layout(cluster, cluster.vms.host)
    units = np.flatnonzero(out[layout.where] & cluster.movable)
    for unit in units[np.argsort(-cluster.size[units], kind="stable")].tolist():
        reason = f"Empties {cluster.hosts.name[layout.where[unit]]}"
        if not moving.send(layout, unit, done & cluster.hosts.usable, reason):
            moving.rehouse(layout, unit, cluster.hosts.usable, reason)
    return ordering.shortened(
        cluster, search.search(cluster, search.Found(layout.host, layout.moves, np.inf)).moves
    )


def _wave(cluster: Cluster, out: np.ndarray, done: np.ndarray, spare: int) -> Wave:
    """The [H] hosts `out` are emptied, and `spare` more may fail. Those that are `done` had their turn."""
    nowhere_else = ~(cluster.allowed & cluster.hosts.usable & ~out).any(axis=1)
    bound = out[cluster.vms.host] & nowhere_else[cluster.unit_of]
    layout = _emptied(_without(cluster.with_goal(spare_hosts=spare), out, bound), out, done)
    stopped = out[layout.host]
    if (stopped != bound).any():  # so that the risk is mended beside those that found no room
        layout = _emptied(_without(cluster.with_goal(spare_hosts=spare), out, stopped), out, done)
    met = keeping.kept_within_goal(layout) is not None and (stopped == bound).all()
    return Wave(out, layout, stopped & cluster.vms.runs, met and spare == cluster.goal.spare_hosts, met)


def _next_wave(cluster: Cluster, waiting: np.ndarray, done: np.ndarray, size: int) -> Wave:
    """Several hosts only while the failure rule holds without them. A single one may use up a spare."""
    spare, hosts = cluster.goal.spare_hosts, np.arange(len(done))
    while size > 1:
        out = np.isin(hosts, waiting[:size])
        if keeping.could_do(cluster, cluster.hosts.usable & ~out):
            wave = _wave(cluster, out, done, spare)
            if wave.within_goal and not (wave.stopped & ~cluster.pinned).any():
                return wave
        size //= 2
    out = hosts == waiting[0]
    may_hold = spare and keeping.could_do(cluster, cluster.hosts.usable & ~out)
    if may_hold and (wave := _wave(cluster, out, done, spare)).within_goal:
        return wave
    return _wave(cluster, out, done, max(spare - 1, 0))


def waves_of(layout: Layout) -> list[Wave]:
    """From a placement that keeps the rules. Empty hosts go first, and then the largest."""
    cluster, host, waves = layout.cluster, layout.host, list[Wave]()
    usable = np.flatnonzero(cluster.hosts.usable)
    waiting = usable[
        np.lexsort((layout.vms[usable], -cluster.strength[usable].round(3), layout.used[usable]))
    ]
    size, done = (
        max(len(usable) // FEW_WAVES, (~layout.used[usable]).sum(), 1),
        np.zeros(len(layout.used), bool),
    )
    while len(waiting):
        waves.append(wave := _next_wave(cluster.starting_at(host), waiting, done, min(size, len(waiting))))
        host, done, waiting = wave.layout.host, done | wave.hosts, waiting[wave.hosts.sum() :]
    return waves
