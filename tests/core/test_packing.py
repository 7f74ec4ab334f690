"""`pack` under vmap and in a kernel, against a loop in plain Python."""

import jax
import numpy as np
import pytest

from protorail_jax.core.devices import as_one_kernel, jit_small_steps
from protorail_jax.simulator import BEST_FIT, SPREAD
from protorail_jax.simulator.hosts import NO_HOST, Limits, Load
from protorail_jax.simulator.hour import Queue
from protorail_jax.simulator.packing import pack

CPU, MEMORY, VMS = 1000, 4000, 150
LIMITS = Limits(np.int32(CPU), np.int32(MEMORY))


def reference(hosts, queue, length, limits, opened):
    cpu, memory, chosen = hosts.cpu.tolist(), hosts.memory.tolist(), [NO_HOST] * len(queue.cpu)
    burst = None if hosts.burst is None else hosts.burst.copy()
    for vm in range(length):
        cores, size = int(queue.cpu[vm]), int(queue.memory[vm])
        fitting = [
            host
            for host in range(len(cpu))
            if (cpu[host] == 0 or cpu[host] + cores <= limits.cpu) and memory[host] + size <= limits.memory
        ]
        if not fitting:
            continue
        if burst is None:
            host = max(fitting, key=cpu.__getitem__)
        else:
            in_use = [host for host in fitting if cpu[host] or host < opened]
            host = min(in_use, key=(queue.burst[:, vm] @ burst).__getitem__, default=fitting[0])
            burst[:, host] += queue.burst[:, vm]
        chosen[vm] = host
        cpu[host] += cores
        memory[host] += size
    return Load(cpu, memory, burst), chosen


def check(packed, hosts, queue, length, limits, opened=0):
    """Compares every lane, and returns the placements."""
    packed = jax.device_get(packed)
    for lane in np.ndindex(packed[1].shape[:-1]):

        def own(value, rank, lane=lane):
            return np.asarray(value)[lane] if np.ndim(value) > rank else value

        def own_load(load):
            return Load(own(load.cpu, 1), own(load.memory, 1), own(load.burst, 2))

        own_limits = Limits(own(limits.cpu, 0), own(limits.memory, 0))
        expected = reference(own_load(hosts), own_load(queue), own(length, 0), own_limits, own(opened, 0))
        np.testing.assert_equal((own_load(packed[0]), packed[1][lane]), expected)
    return packed[1]


def random_queue(rng, lanes, cpu=200, memory=500, vms=VMS):
    """Round sizes, for ties and exact fits; a few are larger than a host."""
    sizes = np.ceil(rng.lognormal(-0.5, 1, (2, *lanes, vms)) * 4) / 4
    return Load((sizes[0] * cpu).astype(np.int32), (sizes[1] * memory).astype(np.int32))


def random_hosts(rng, lanes, slots, share):
    """About `share` of the slots are in use, some over a limit and some far over."""
    in_use = rng.random((*lanes, slots)) < share
    cpu = rng.choice([50, 300, 500, 950, CPU, CPU + 1, 2**26], in_use.shape)
    memory = rng.choice([0, 1000, 3500, MEMORY, MEMORY + 1], in_use.shape)
    return Load((cpu * in_use).astype(np.int32), (memory * in_use).astype(np.int32))


def pack_lane(hosts, queue, length, limits, opened=0):
    vms = np.arange(len(queue.cpu), dtype=np.int32)
    packer, nowhere = BEST_FIT if hosts.burst is None else SPREAD, np.full_like(vms, NO_HOST)
    return pack(packer, hosts, nowhere, queue, Queue(vms, length), limits, opened)


@jit_small_steps(matmuls=False)
def pack_lanes(hosts, queue, length, limits, opened=None):
    """One lane after another, as a replay does on a CPU."""

    def one_by_one(hosts, lanes, length, limits):
        return jax.lax.map(lambda own: pack_lane(hosts, own[0], length, limits, own[1]), lanes)

    opened = np.zeros(len(queue.cpu), np.int32) if opened is None else opened
    return as_one_kernel(one_by_one, hosts, (queue, opened), length, limits)


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize(("lanes", "slots"), [(7, 32), (8, 1), (9, 37), (16, 48)])
def test_lanes_pack_as_the_reference_does(lanes, slots, spread):
    rng, ran_out = np.random.default_rng(lanes), False
    for share, length, cpu, memory in [
        (0, VMS, 200, 500),
        (0, VMS, 40, 1200),  # bound by memory
        (0, VMS, 800, 100),  # out of slots
        (0.05, VMS, 200, 500),  # gaps before the last host in use
        (0.6, VMS, 200, 500),
        (0.6, 3, 200, 500),
        (1, VMS, 2, 500),  # some VMs reserve no CPU
        (0, VMS, 2**24, 1),  # would overflow a key
        (0.6, 0, 200, 500),
    ]:
        hosts, queue = random_hosts(rng, (), slots, share), random_queue(rng, (lanes,), cpu, memory)
        if spread:
            hosts = hosts._replace(burst=rng.integers(-3, 4, (3, slots), np.int32) * (hosts.cpu > 0))
            queue = queue._replace(burst=rng.integers(-3, 4, (lanes, 3, VMS), np.int32))
        arguments = (hosts, queue, np.int32(length), LIMITS, rng.integers(0, slots + 2, lanes, np.int32))
        ran_out |= (check(pack_lanes(*arguments), *arguments)[:, :length] == NO_HOST).any()
    assert ran_out


@pytest.mark.parametrize(("cpu", "memory"), [(300, 500), (100, 1500), (300, 1)])
@pytest.mark.parametrize("share", [0, 0.1])
def test_many_hosts_and_a_long_queue(cpu, memory, share):
    """The last VM goes back to a gap in an early host."""
    rng = np.random.default_rng(5)
    hosts, queue = (
        random_hosts(rng, (), 256, share),
        random_queue(rng, (8,), cpu, memory, 700),
    )
    queue.cpu[:, -1] = queue.memory[:, -1] = 1
    arguments = (hosts, queue, np.int32(700), LIMITS)
    chosen = check(pack_lanes(*arguments), *arguments)
    assert chosen[:, -1].min() < chosen.max() / 2


def test_the_largest_limit_that_a_sweep_allows():
    rng, limits = np.random.default_rng(0), Limits(np.int32(2**25 - 3), np.int32(2**30))
    hosts, queue = random_hosts(rng, (), 64, 0.1), random_queue(rng, (32,), 2**23, 2**24)
    arguments = (hosts, queue, np.int32(VMS), limits)
    check(pack_lanes(*arguments), *arguments)


@pytest.mark.parametrize("varying", ["hosts", "queue", "length", "limits"])
def test_any_one_argument_may_differ_among_lanes(varying):
    rng = np.random.default_rng(1)
    shape = {name: (8,) if name == varying else () for name in ("hosts", "queue", "length", "limits")}
    arguments = (
        random_hosts(rng, shape["hosts"], 40, 0.2),
        random_queue(rng, shape["queue"]),
        rng.integers(VMS // 2, VMS, shape["length"], np.int32),
        Limits(*(rng.integers(limit, 2 * limit, shape["limits"], np.int32) for limit in (CPU, MEMORY))),
    )
    *axes, limits = (0 if own else None for own in shape.values())
    check(jax.vmap(pack_lane, (*axes, Limits(limits, limits, None)))(*arguments), *arguments)


@pytest.mark.parametrize("length", [0, 1, VMS])
def test_constant_arguments(length):
    """XLA folds these into the kernel unless it is stopped, and then aborts on the unused argument."""
    rng = np.random.default_rng(2)
    hosts, queue = random_hosts(rng, (), 32, 0), random_queue(rng, (8,))
    packed = jax.jit(lambda queue: pack_lanes.__wrapped__(hosts, queue, length, Limits(CPU, MEMORY)))(queue)
    check(packed, hosts, queue, length, LIMITS)


@pytest.mark.parametrize("lanes", [(), (2, 8), (8, 2)])
def test_no_vmap_and_nested_vmaps(lanes):
    rng, mapped = np.random.default_rng(3), pack_lane
    for _ in lanes:
        mapped = jax.vmap(mapped, (None, 0, None, None))
    arguments = (random_hosts(rng, (), 32, 0.2), random_queue(rng, lanes), VMS, LIMITS)
    check(jax.jit(mapped)(*arguments), *arguments)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernel is for CPUs")
def test_xla_still_makes_one_kernel_of_the_loop(slots=64):
    """It rests on an attribute that XLA does not document. Without it the results hold, and come slowly."""
    rng = np.random.default_rng(4)
    arguments = (random_hosts(rng, (), slots, 0), random_queue(rng, (32,)), VMS, LIMITS)
    lines = jax.jit(pack_lanes).lower(*arguments).compile().as_text().splitlines()
    assert any(" call(" in line and "xla_cpu_small_call" in line and "inlineable" in line for line in lines)
