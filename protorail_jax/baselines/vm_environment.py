"""The simulator as an Environment: a sample of the fleet, packed anew by best-fit every hour.

Packing anew makes a rate act within its own hour, which is the easiest case for a learner.
"""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.baselines.environment import Feedback, Scene
from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.fleet import Fleet
from protorail_jax.learning import vm_examples
from protorail_jax.learning.examples import Examples
from protorail_jax.policy import MIN_RATE
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator import workload
from protorail_jax.simulator.hosts import NO_HOST, totals
from protorail_jax.simulator.hour import Hour, Queue, Site, reserve
from protorail_jax.simulator.packers import BEST_FIT
from protorail_jax.simulator.packing import nothing_placed, place_waiting

AGENTS = 256


class Episode(NamedTuple):
    time: Array  # []
    entity: Array  # [N], in the order of arrival


@flax.struct.dataclass
class VmEnvironment:
    """Benefit is in saved cores. A hot host is a harm of all its cores, so price 1 makes it a total loss."""

    requested: Array  # [T, E] millicores; 0 where there is no example
    used: Array  # [T, E] millicores
    memory: Array  # [T, E] MiB
    busy_times: Array  # the steps that have an example
    site: Site
    host_cores: Numeric  # []
    agents: int = flax.struct.field(pytree_node=False)
    capacity: int = flax.struct.field(pytree_node=False)

    def reset(self, key: Array) -> tuple[Episode, Scene]:
        time_key, order_key = jax.random.split(key)
        time = jax.random.choice(time_key, self.busy_times)
        shuffle = jax.random.uniform(order_key, self.requested.shape[1:])
        entity = jax.lax.top_k(shuffle + (self.requested[time] > 0), self.agents)[1]
        return Episode(time, entity), Scene(time, entity, jnp.zeros((self.agents, 2)))

    def step(self, state: Episode, action: Array) -> tuple[Episode, Scene, Feedback]:
        requested, memory, used = (
            table[state.time, state.entity] for table in (self.requested, self.memory, self.used)
        )
        order = jnp.arange(self.agents)
        hour = Hour(
            requested, memory, used[None], jnp.bool_(True), queue=Queue(order, jnp.int32(self.agents))
        )
        vms = reserve(hour, jnp.clip(action, MIN_RATE, 1))
        cluster = place_waiting(BEST_FIT, nothing_placed(vms, self.capacity), hour, vms, self.site.limits)
        placed = (requested > 0) & (cluster.host != NO_HOST)
        # A hot host's harm falls on the VMs that used more than they reserved, or else on all, by use.
        blame = jnp.maximum(used - vms.cpu, 0) + 1e-4 * used
        by_host = totals((used, vms.cpu, blame), cluster.host, self.capacity)
        host_used, host_reserved, host_blame = (placed * total[cluster.host] for total in by_host)
        feedback = Feedback(
            benefit=placed * (requested - vms.cpu) / 1000,
            harm=(host_used > self.site.hot) * self.host_cores * blame / jnp.maximum(host_blame, 1e-6),
            events=jnp.sum(by_host[0] > self.site.hot),
            exposure=jnp.sum(cluster.hosts.cpu > 0),
        )
        free = 1 - jnp.stack([host_used, host_reserved], axis=1) / (1000 * self.host_cores)
        following = Episode((state.time + 1) % len(self.requested), state.entity)
        return following, Scene(*following, placed[:, None] * free), feedback


def vm_environment(past: Fleet, examples: Examples, site: SiteOptions) -> VmEnvironment:
    """Over `examples`, which `vm_examples` made of `past`."""
    size = np.asarray(examples.size)
    memory_gb = past.memory_gb[np.ix_(vm_examples.training_vms(past), vm_examples.training_hours(past))].T
    agents, present = min(AGENTS, size.shape[1]), size > 0
    shares = np.maximum(size / (site.admit_share * site.host_cores), memory_gb / site.host_memory_gb)
    # Room for twice the hosts that full requests need. A VM that still finds none earns nothing.
    capacity = 1 << int(min(2 * agents * shares[present].mean() + 4, agents)).bit_length()
    environment = VmEnvironment(
        requested=workload.millicores(size),
        used=workload.millicores(size * np.asarray(examples.target)),
        memory=np.ceil(memory_gb * 1024).astype(np.int32) * present,
        busy_times=np.flatnonzero(present.any(axis=1)).astype(np.int32),
        site=workload.site_of(site),
        host_cores=np.float32(site.host_cores),
        agents=agents,
        capacity=capacity,
    )
    return jax.device_put(environment)
