"""Replays of rates: one, or many in one compiled call."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.devices import LIGHT, as_one_kernel, jit_small_steps, sharded_vmap, side_by_side
from protorail_jax.core.hosts import Hosts
from protorail_jax.policy import Forecast
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator import mover
from protorail_jax.simulator.control import GAIN, Control, Controller
from protorail_jax.simulator.environment import (
    Action,
    Environment,
    State,
    Tally,
    environment_of,
    environment_over,
    reset,
)
from protorail_jax.simulator.hosts import NO_HOST, committed, row_of
from protorail_jax.simulator.hour import Hour, Site, reserve
from protorail_jax.simulator.loop import Replayed, run
from protorail_jax.simulator.packers import BEST_FIT, Packer, packer_of
from protorail_jax.simulator.packing import nothing_placed, place_waiting, still_placed, tally_of
from protorail_jax.simulator.workload import Workload, new_periods


class Mode(NamedTuple):
    """What is fixed at compile time."""

    slots: int  # H
    packer: Packer = BEST_FIT
    sticky: bool = False
    always_clear: bool = False  # promises `hour.clear`, and skips dead work
    keep_placements: bool = False
    in_kernel: bool = False  # the replay stands in `as_one_kernel`
    hourly: bool = False  # promises that every hour is a new period, so no rate is carried over
    hours_at_once: int = 1  # more promise `always_clear` and no controller, so that hours are independent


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


def _replay_rates(
    lane: Lane,
    environment: Environment,
    inputs: Inputs,
    mode: Mode,
    start: Array | None = None,
    lanes: Array | None = None,
) -> Replayed:
    """One lane; or, as in `run`, the first `lanes` of several."""
    # The seed; the rates in force, unless every hour sets new ones; and for a tally, each host's VMs.
    Memory = tuple[Array, Any, Any]

    def place(
        memory: Memory, state: State, hour: Hour, caution: Array
    ) -> tuple[Memory, Action, Tally | None]:
        (seed, earlier, count), rates = memory, row_of(inputs.rates, state.hour)
        hour = hour._replace(queue=hour.queue and hour.queue._replace(vms=hour.queue.vms[seed]))
        forecast = Forecast(rates.base[seed], rates.margin[seed], rates.floor)
        rate = forecast.rate(caution, inputs.control.floor_from)
        if not mode.hourly:
            earlier = rate = jnp.where(rates.new_period | (state.host == NO_HOST), rate, earlier)
        vms = reserve(hour, rate, rates.covariance)
        limits = inputs.site.limits._replace(sigmas=caution * inputs.site.limits.sigmas)
        # The mover needs the counts, and a tally the use too. After a full packing, summing them is faster.
        if mode.sticky or (mode.in_kernel and not mode.always_clear):
            vms = vms._replace(vms=jnp.ones_like(vms.cpu), used=hour.used if mode.in_kernel else None)

        placed = nothing_placed(vms, mode.slots)
        if not mode.always_clear:
            stay = mode.sticky or ~hour.clear  # a sticky replay clears only before it has placed any
            placed = still_placed(vms, state, count, stay, mode.in_kernel)
            placed = mover.evict_for_memory(mode.packer, placed, vms, limits)
        placed = place_waiting(mode.packer, placed, hour, vms, limits)
        if mode.sticky:
            budget = row_of(environment.budget, state.hour)
            placed = mover.rebalance(mode.packer, placed, vms, limits, state, budget, mode.in_kernel)
        tally, count = tally_of(placed, environment.hours, state.hour) if mode.in_kernel else (None, None)
        action = Action(placed.host, rate, committed(placed.hosts, limits), placed.moves)
        return (seed, earlier, count), action, tally

    def place_ahead(actions: Action, state: State, _: Hour, caution: Array) -> tuple[Action, Action, None]:
        """Packs a block of independent hours side by side, and then hands out one an hour."""
        within = state.hour % mode.hours_at_once
        actions = lax.cond(within == 0, block_from, lambda *_: actions, state, caution)
        return actions, row_of(actions, within), None

    def block_from(state: State, caution: Array) -> Action:
        def at(hour: Array) -> Action:
            return place(memory, state._replace(hour=hour), row_of(environment.hours, hour), caution)[1]

        return jax.vmap(at)(state.hour + jnp.arange(mode.hours_at_once))

    state = reset(environment, start)[0]
    rate = None if mode.hourly else jnp.ones(lane.seed.shape + state.host.shape)
    memory = lane.seed, rate, jnp.zeros((*lane.seed.shape, mode.slots), jnp.int32) if mode.in_kernel else None
    controller = Controller(lane.caution, lane.gain, inputs.control, inputs.rates.new_period)
    if mode.hours_at_once == 1:
        replayed = run(environment, state, place, memory, controller, lanes)
    else:
        no_actions = jax.tree.map(jnp.zeros_like, jax.eval_shape(block_from, state, lane.caution))
        replayed = run(environment, state, place_ahead, no_actions, controller)
    return replayed if mode.keep_placements else replayed._replace(host=None, rate=None)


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
        workload: T hours of V VMs, from `workload_of`.
        rates: The share of its vCPUs that each VM reserves, broadcast to [T, V]; or a Forecast.
        hosts: The H hosts that the packer may use.
        key: Orders the VMs that arrive together.
        options: The packer, the placement and the limits. Their host size is not read.
        caution: Multiplies the rates, or a Forecast's margin. With `risk`, it is only the first value.
        risk: The share of host-hours that may be hot. If given, a controller adjusts the caution to meet it.
        caution_range: The least and the most caution that the controller may set.
        start: [V] each VM's host before the first hour, or -1.
    """
    environment, (steps, vms) = environment_of(workload, hosts, options), workload.vcpus.shape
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
    order = jax.random.uniform(key, (vms,)) - (0 if workload.priority is None else workload.priority)
    hours = environment.hours._replace(order=jnp.broadcast_to(order, (steps, vms)))
    if sticky and start is None:
        hours = hours._replace(clear=np.arange(steps) == 0)
    inputs = Inputs(
        hours,
        Rates(base[:, None], margin[:, None], floor, new_period, None),
        environment.site,
        Control(1.0 if risk is None else risk, *caution_range),
    )
    lane = Lane(np.array(0), jnp.asarray(caution, jnp.float32), np.array(GAIN * (risk is not None)))
    mode = Mode(environment.slots, packer, sticky, keep_placements=True)
    return _replay_rates(lane, dataclasses.replace(environment, hours=hours), inputs, mode, start)


_KERNEL_OPTIONS = LIGHT | {
    "xla_cpu_enable_fast_min_max": True,  # rates are finite, so a minimum need not look for NaN
    "xla_cpu_copy_insertion_use_region_analysis": True,  # or each lane's turn copies the state of them all
}


@jit_small_steps(static="mode", matmuls=False, effort=lambda mode: _KERNEL_OPTIONS if mode.in_kernel else {})
def replay_lanes(lanes: Lane, inputs: Inputs, count: Array, mode: Mode) -> Replayed:
    """Every lane of P policies on C clusters, as [P, C, L, T]. Lanes from `count` on may be skipped.

    `lanes` are [P, L]. The hours of `inputs` have a leading axis C, and the rest of them P and C.
    """
    over = lax.map if mode.in_kernel else side_by_side

    def of_cluster(lanes: Lane, count: Array, inputs: Inputs) -> Replayed:
        shared = environment_over(inputs.hours, inputs.site, mode.slots), inputs
        if mode.in_kernel:
            return _replay_rates(lanes, *shared, mode, lanes=count)
        return sharded_vmap(lambda lane, shared: _replay_rates(lane, shared[0], shared[1], mode))(
            lanes, shared
        )

    def of_all(lanes: Lane, inputs: Inputs, count: Array) -> Replayed:
        def of_policy(own: tuple[Lane, Any]) -> Replayed:
            return over(functools.partial(of_cluster, own[0], count), Inputs(inputs.hours, *own[1]))

        return over(of_policy, (lanes, inputs[1:]))

    return as_one_kernel(of_all, lanes, inputs, count) if mode.in_kernel else of_all(lanes, inputs, count)
