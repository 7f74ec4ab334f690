"""A whole replay as one pure function, and many of them in one compiled call."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.devices import LIGHT, as_one_kernel, jit_small_steps, sharded_vmap, side_by_side
from protorail_jax.core.hosts import Hosts
from protorail_jax.policy import Forecast
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator.control import GAIN, Control, next_caution
from protorail_jax.simulator.hosts import NO_HOST
from protorail_jax.simulator.hour import Cluster, Hour, Mode, Outcome, Site, reserve, step
from protorail_jax.simulator.packers import packer_of
from protorail_jax.simulator.workload import Workload, in_integers, new_periods, site_of


class Lane(NamedTuple):
    """One replay among many: a seed at a caution."""

    seed: Array  # [] index into the seed axis of the inputs
    caution: Array  # [] at the first hour
    gain: Array  # [] of the risk controller


class Rates(NamedTuple):
    """A `policy.Forecast`, hour by hour."""

    base: Array  # [T, S, V]
    margin: Array  # [T, S, V]
    floor: Array  # [T, V]
    new_period: Array  # [T] bool; in other hours only arriving VMs get a new rate
    covariance: tuple[Array, Array] | None  # [T, V, R] and [T, V], in the units of a HostCovariance


class Inputs(NamedTuple):
    hours: Hour  # stacked over T, with a seed axis after it in the queue
    rates: Rates
    site: Site  # `limits.sigmas` is at caution 1
    control: Control


class Replayed(NamedTuple):
    """The result of a replay: what happened in each of T hours."""

    outcome: Outcome  # [T] each
    caution: Array  # [T] in force
    host: Any  # [T, V] each VM's host, -1 where it is not live; None if placements were not kept
    rate: Any  # [T, V] the share of its vCPUs that each VM reserved; None if `host` is

    def moves(self, start: Array | None = None) -> np.ndarray:
        """Lists one replay's moves as rows of (hour, VM, from host, to host). Call it outside `jit`.

        Give the replay's [V] `start` to include the moves of the first hour.
        """
        after = np.asarray(self.host)
        before = np.vstack([after[0] if start is None else start, after[:-1]])
        hour, vm = np.nonzero((before != after) & (before != NO_HOST) & (after != NO_HOST))
        return np.column_stack([hour, vm, before[hour, vm], after[hour, vm]])


def _replay_lane(lane: Lane, inputs: Inputs, mode: Mode, start: Array | None = None) -> Replayed:
    Carry = tuple[Cluster, Array, Array, Array]

    def one_hour(carry: Carry, now: tuple[Hour, Rates]) -> tuple[Carry, Replayed]:
        cluster, rate, caution, next_period_caution = carry
        hour, rates = now
        caution = jnp.where(rates.new_period, next_period_caution, caution)
        forecast = Forecast(rates.base[lane.seed], rates.margin[lane.seed], rates.floor)
        advised = forecast.rate(caution, inputs.control.floor_from)
        rate = (
            advised if mode.hourly else jnp.where(rates.new_period | (cluster.host == NO_HOST), advised, rate)
        )
        limits = inputs.site.limits._replace(sigmas=caution * inputs.site.limits.sigmas)
        vms, site = reserve(hour, rate, rates.covariance), inputs.site._replace(limits=limits)
        cluster, outcome = step(cluster, hour.of_seed(lane.seed), vms, site, mode)
        next_period_caution = next_caution(
            next_period_caution, outcome.hot, outcome.hosts, lane.gain, inputs.control
        )
        kept = (cluster.host, rate) if mode.keep_placements else (None, None)
        return (cluster, rate, caution, next_period_caution), Replayed(outcome, caution, *kept)

    vms = inputs.hours.requested.shape[1]
    cluster = Cluster(
        jnp.full(vms, NO_HOST) if start is None else jnp.asarray(start, jnp.int32), jnp.int32(0)
    )
    first: Carry = (cluster, jnp.ones(vms), lane.caution, lane.caution)
    if mode.hours_at_once == 1:
        return lax.scan(one_hour, first, (inputs.hours, inputs.rates))[1]

    def some_hours(last: Array, now: tuple[Hour, Rates]) -> tuple[Array, Replayed]:
        ((host, _), *_), replayed = jax.vmap(lambda one: one_hour(first, one))(now)
        before = jnp.concatenate([last[None], host[:-1]])
        moves = jnp.sum((now[0].requested > 0) & (before != NO_HOST) & (host != before), axis=1)
        return host[-1], replayed._replace(outcome=replayed.outcome._replace(moves=moves))

    blocks = jax.tree.map(
        lambda field: field.reshape(-1, mode.hours_at_once, *field.shape[1:]), (inputs.hours, inputs.rates)
    )
    return jax.tree.map(
        lambda field: lax.collapse(field, 0, 2), lax.scan(some_hours, cluster.host, blocks)[1]
    )


def replay(
    workload: Workload,
    rates: Numeric | Forecast,
    hosts: Hosts,
    key: Array,
    options: SiteOptions = SiteOptions(),
    *,
    caution: Numeric = 1.0,
    risk: Numeric | None = None,
    caution_range: tuple[float, float] = (0.5, 4.0),
    start: Array | None = None,
) -> Replayed:
    """Simulates T hours of one cluster: packs VMs by what they reserve, then scores what they used.

    Args:
        rates: The share of its vCPUs that each VM reserves, broadcast to [T, V]; or a Forecast.
        key: Orders the VMs that arrive together.
        options: The packer, the placement and the limits. Their host size is not read.
        caution: Multiplies the rates, or a Forecast's margin. With `risk`, it is only the first value.
        risk: The share of host-hours that may be hot. If given, a controller adjusts the caution to meet it.
        caution_range: The least and the most caution that the controller may set.
        start: [V] each VM's host before the first hour, or -1.
    """
    chex.assert_rank([workload.vcpus, hosts.cores], [2, 1])
    chex.assert_equal_shape([hosts.cores, hosts.memory_gb])
    chex.assert_equal_shape_prefix([workload.vcpus, workload.memory_gb], 2)
    chex.assert_shape(workload.cpu, (len(workload.vcpus), ..., workload.vcpus.shape[1]))
    steps, vms = workload.vcpus.shape
    if start is not None:
        chex.assert_shape(start, (vms,))
    forecast = rates if isinstance(rates, Forecast) else Forecast(0.0, rates)
    packer, sticky = packer_of(options.packer), options.placement != "repack"
    if forecast.covariance is not None or packer.reads_bursts != (workload.burst is not None):
        raise ValueError(
            "`replay` takes rates for each VM, and a workload that was made for the same packer."
        )

    base, margin, floor = (
        jnp.broadcast_to(jnp.asarray(each, jnp.float32), (steps, vms)) for each in forecast[:3]
    )
    new_period = new_periods(np.arange(steps), options.period_hours)
    clear = (np.arange(steps) == 0) & (start is None) if sticky else new_period
    order = jax.random.uniform(key, (vms,)) - (0 if workload.priority is None else workload.priority)
    hours = in_integers(workload, clear)._replace(order=jnp.broadcast_to(order, (steps, vms)))
    control = Control(1.0 if risk is None else risk, *caution_range)
    inputs = Inputs(
        hours,
        Rates(base[:, None], margin[:, None], floor, new_period, None),
        site_of(options, hosts),
        control,
    )
    lane = Lane(np.array(0), jnp.asarray(caution, jnp.float32), np.array(GAIN * (risk is not None)))
    return _replay_lane(lane, inputs, Mode(len(hosts.cores), packer, sticky, keep_placements=True), start)


@jit_small_steps(static="mode", matmuls=False, effort=lambda mode: LIGHT if mode.in_kernel else {})
def replay_lanes(lanes: Lane, inputs: Inputs, mode: Mode) -> Replayed:
    """Every lane of P policies on C clusters, as [P, C, L, T].

    `lanes` are [P, L]. The hours of `inputs` have a leading axis C, and the rest of them P and C.
    """
    one_lane = functools.partial(_replay_lane, mode=mode)
    over = lax.map if mode.in_kernel else side_by_side

    def of_cluster(lanes: Lane, inputs: Inputs) -> Replayed:
        if mode.in_kernel:
            return lax.map(lambda lane: one_lane(lane, inputs), lanes)
        return sharded_vmap(one_lane)(lanes, inputs)

    def of_all(lanes: Lane, inputs: Inputs) -> Replayed:
        def of_policy(own: tuple[Lane, Any]) -> Replayed:
            return over(functools.partial(of_cluster, own[0]), Inputs(inputs.hours, *own[1]))

        return over(of_policy, (lanes, inputs[1:]))

    return as_one_kernel(of_all, lanes, inputs) if mode.in_kernel else of_all(lanes, inputs)
