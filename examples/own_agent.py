"""Place the VMs with an agent of your own: `python examples/own_agent.py`.

It packs a synthetic fleet by each VM's recent peak, and relieves the fullest host when it may move a VM.
"""

import jax
import jax.numpy as jnp
import numpy as np

import protorail_jax as pr
from protorail_jax import simulator

HOSTS, CORES, MEMORY_GB, HOURS = 32, 16, 256, np.arange(24, 192)
fleet = pr.load_trace(synthetic_vms=60, synthetic_days=8).fleet
hosts = simulator.Hosts.alike(HOSTS, CORES, MEMORY_GB)
environment = simulator.environment_of(simulator.workload_of(fleet, HOURS), hosts)


def act(seen: simulator.Observation, peak: jax.Array, limit: jax.Array) -> jax.Array:
    """Each VM's host. Those that wait, must leave or should leave go to the fullest host that has room."""
    held = jax.ops.segment_sum(peak, seen.host, HOSTS)
    heaviest = jnp.arange(len(peak)) == jnp.argmax(peak * (seen.host == held.argmax()))
    relieves = heaviest & (held.max() > limit) & (seen.moves_left > 0)
    waits = (seen.requested > 0) & ((seen.host < 0) | (seen.free_memory[seen.host] < 0) | relieves)

    def place(vm: jax.Array, host: jax.Array) -> jax.Array:
        cpu, memory = (jax.ops.segment_sum(each, host, HOSTS) for each in (peak, seen.memory))
        fits = ((cpu + peak[vm] <= limit) | (cpu == 0)) & (memory + seen.memory[vm] <= 1024 * MEMORY_GB)
        return jnp.where(waits[vm], host.at[vm].set(jnp.argmax(jnp.where(fits, cpu, -1))), host)

    return jax.lax.fori_loop(0, len(peak), place, jnp.where(waits, -1, seen.host))


def episode(fill: jax.Array) -> tuple[jax.Array, simulator.Outcome]:
    """A week's placements and outcomes, if the VMs' peaks may add up to this share of a host."""

    def hour(carry: tuple, _: None) -> tuple[tuple, tuple[jax.Array, simulator.Outcome]]:
        state, seen, peak = carry
        peak = jnp.where(seen.host < 0, 0.4 * seen.requested, jnp.maximum(0.99 * peak, seen.used))
        action = act(seen, peak, fill * 1000 * CORES)
        state, seen, outcome = simulator.step(environment, state, action)
        return (state, seen, peak), (action, outcome)

    state, seen = simulator.reset(environment)
    return jax.lax.scan(hour, (state, seen, jnp.zeros(len(seen.host))), length=len(HOURS))[1]


fills = np.array([0.6, 0.9, 1.2])
placements, outcomes = jax.jit(jax.vmap(episode))(fills)
for fill, used, hot, moves in zip(fills, outcomes.hosts, outcomes.hot, outcomes.moves, strict=True):
    print(f"Fill {fill}: {used.mean():.1f} hosts, {hot.sum() / used.sum():.1%} hot, {moves.sum()} moves")
