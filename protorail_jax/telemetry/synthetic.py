"""A seeded synthetic fleet: 30 services of the paper's three kinds, with noise, bursts and turnover."""

import numpy as np

from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet, hour_of_week
from protorail_jax.telemetry import slots
from protorail_jax.telemetry.trace import Trace

KINDS = ("working hours", "flat", "evening")
SERVICES = 30
_START = np.datetime64("2025-01-06T00", "h")  # a Monday


def planted_kinds(trace: Trace) -> np.ndarray:
    """[V] index into KINDS. It is for scoring a clustering; no policy may read it."""
    return np.asarray(trace.fleet.service) % len(KINDS)


def _service_demand(rng: np.random.Generator, hours: int) -> np.ndarray:
    """[SERVICES, T] share of the vCPUs, before each VM's own level and noise."""
    hour = np.arange(hours)
    kind = np.arange(SERVICES)[:, None] % len(KINDS)

    def per_service(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (SERVICES, 1))

    peak_hour = np.where(kind == 0, 12.5, 20.5) + per_service(-1, 1)
    hours_off_peak = (hour - peak_hour + 12) % HOURS_PER_DAY - 12
    daily = np.exp(-0.5 * np.abs(hours_off_peak / np.where(kind == 0, 3.8, 2.4)) ** 3)
    weekend = hour // HOURS_PER_DAY % 7 >= 5
    daily *= np.where(weekend, np.where(kind == 0, 0.3, 1.15), 1)
    demand = np.where(
        kind == 1, per_service(0.12, 0.35), per_service(0.04, 0.1) + per_service(0.25, 0.5) * daily
    )

    # Bursts come unannounced and fade: about one a week for a service, and one that reaches a third of all.
    onset = rng.random((SERVICES, hours)) < 1 / 168
    onset |= (rng.random(hours) < 1 / 168) & (rng.random((SERVICES, hours)) < 1 / 3)
    burst = onset * rng.uniform(0.1, 0.3, onset.shape)
    for t in range(1, hours):
        burst[:, t] = np.maximum(burst[:, t], 0.6 * burst[:, t - 1])
    return (demand + burst).astype(np.float32)


def _lifetimes(rng: np.random.Generator, vms: int, hours: int) -> np.ndarray:
    """[V, T] live: a tenth of the VMs arrive late, a tenth leave early, and a few are off for some hours."""
    hour = np.arange(hours)

    def moment(share: float, otherwise: int) -> np.ndarray:
        return np.where(rng.random((vms, 1)) < share, rng.integers(1, max(hours, 2), (vms, 1)), otherwise)

    arrival, departure, pause = moment(0.1, 0), moment(0.1, hours), moment(0.03, hours)
    departure = np.where(departure > arrival, departure, hours)
    paused = (hour >= pause) & (hour < pause + 6) & (pause > arrival)
    return (hour >= arrival) & (hour < departure) & ~paused


def _within_hours(rng: np.random.Generator, cpu: np.ndarray, service: np.ndarray, step: int) -> np.ndarray:
    """[V, T, N] use every five minutes dips below the hour's peak, partly in step with the VM's service."""
    fine = slots.unknown((*cpu.shape, 60 // step))
    shared = rng.standard_normal((SERVICES, cpu.shape[1], 12), np.float32)
    starts = np.searchsorted(np.arange(0, 60, 5), np.arange(0, 60, step))
    for part in slots.parts((*cpu.shape, 12)):
        noise = 0.08 * shared[service[part]] + 0.15 * rng.standard_normal((*cpu[part].shape, 12), np.float32)
        samples = cpu[part, :, None] * np.exp(noise - noise.max(axis=-1, keepdims=True))
        fine[part] = np.maximum.reduceat(samples, starts, axis=-1)
    return fine


def synthetic_trace(vms: int = 600, days: int = 28, seed: int = 0, step_minutes: int = 60) -> Trace:
    """`vms` VMs over `days` days from a Monday, with a peak for each `step_minutes`."""
    rng = np.random.default_rng(seed)
    hours = days * HOURS_PER_DAY
    service = (np.arange(vms) % SERVICES).astype(np.int32)
    live = _lifetimes(rng, vms, hours)

    def per_vm(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)[:, None]

    cpu = _service_demand(rng, hours)[service] * per_vm(rng.lognormal(0, 0.2, vms))
    cpu *= np.exp(0.15 * rng.standard_normal((vms, hours), np.float32))
    cpu = np.clip(cpu, 0, 1) * live

    vcpus = per_vm(rng.choice([1, 2, 4, 8, 16], vms, p=[0.15, 0.35, 0.3, 0.15, 0.05])) * live
    resized_at = np.where(rng.random(vms) < 0.02, rng.integers(0, hours, vms), hours)[:, None]
    vcpus[(np.arange(hours) >= resized_at) & (vcpus < 16)] *= 2
    fleet = Fleet(
        cpu=cpu,
        live=live,
        vcpus=vcpus,
        memory_gb=vcpus * per_vm(rng.choice([2, 4, 8], vms)),
        mem=(per_vm(rng.uniform(0.2, 0.6, vms)) + 0.3 * cpu) * live,
        net_kbps=per_vm(rng.lognormal(5, 1, vms)) * cpu,
        service=service,
        cluster=np.zeros(vms, np.int32),
        first_hour_of_week=hour_of_week(_START),
        fine_cpu=_within_hours(rng, cpu, service, step_minutes) if step_minutes < 60 else None,
    )
    return Trace(
        fleet=fleet,
        vm_ids=tuple(f"synthetic-{index:0{len(str(vms))}d}" for index in range(vms)),
        start=_START,
        source="synthetic fleet",
        services=tuple(f"service-{index:02d}" for index in range(SERVICES)),
        synthetic=True,
    )
