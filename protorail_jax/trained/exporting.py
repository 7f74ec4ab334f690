"""A model as one `jax.export` function, from a cluster's raw usage to its calibrated rates."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax import __version__
from protorail_jax.core import files
from protorail_jax.core.arrays import Array
from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.core.history import History, Present, history_of
from protorail_jax.evaluation.advised import advised
from protorail_jax.learning.inference import explain_observed
from protorail_jax.learning.prototype_policy import has_prototypes, learns
from protorail_jax.model import features
from protorail_jax.policy import pool_by_service
from protorail_jax.trained.model import Model
from protorail_jax.trained.next_period import PRESENT_HOURS

FORMAT_VERSION = 2  # 1 left out advice
PLATFORMS = ("cpu", "cuda", "tpu")
DEFAULT_NAME = "model.jaxexport"
LOADS_WITH = (
    f"JAX {jax.__version__}, and releases up to six months newer or three weeks older. For any other, "
    "export the checkpoint again with that JAX"
)


class Argument(NamedTuple):
    name: str
    shape: tuple[str | int, ...]
    dtype: str
    meaning: str


def arguments(model: Model) -> tuple[Argument, ...]:
    """The window is a week, or longer for a policy that reads further back."""
    window = ("vms", max(model.policy.history_hours, HOURS_PER_WEEK))
    step = model.origin.step_minutes
    slots, peaks = (
        ((), "Hourly peaks") if step == 60 else ((60 // step,), f"Peaks of each hour's {step}-minute slots")
    )
    meaning = f"{peaks} as shares of the vCPUs, oldest first; NaN where no row"
    for_advice = (
        Argument(
            "named",
            ("vms", len(model.advice)),
            "bool",
            "For each row of `advice`: its target is the VM or its service, or matches one as a shell "
            "pattern. After vm: only the VM counts. Leave a kind's column false; the function finds its VMs",
        ),
        Argument("hour", (), "int32", "The hour to decide, counted from 1970-01-01 00:00 UTC"),
    )
    return (
        Argument("cpu_peak", (*window, *slots), "float32", meaning),
        Argument("vcpus", window, "float32", "The size in each of those hours"),
        Argument("mem_peak", window, "float32", "Hourly peaks as shares of the memory; 0 or NaN if unknown"),
        Argument("net_kbps", window, "float32", "Network traffic; 0 or NaN if unknown"),
        Argument("memory_gb", ("vms",), "float32", "Provisioned memory; 0 or NaN if unknown"),
        Argument("service", ("vms",), "int32", "Any number that a service's VMs share; negative for none"),
        Argument(
            "earlier_hours", ("vms",), "int32", "Hours of history before these; 0 is the cautious choice"
        ),
        Argument("hour_of_week", (), "int32", "Of the hour to decide; Monday 00:00 UTC is 0"),
        *(for_advice if model.advice else ()),
    )


def _tally(model: Model, history: History, present: Present, named: Array, hour: Array) -> Array:
    """[V] the votes in force that the model has not learned.

    As in `recommend`, a target that names no VM is taken for a kind.
    """
    slots, total = {each.name: each.slot for each in model.prototypes}, jnp.zeros(named.shape[0])
    nearest = jnp.full(named.shape[0], -1)
    if has_prototypes(policy := model.policy):
        observation = features.observe(history.last(policy.history_hours), present)
        nearest = explain_observed(policy.encoder, policy.head, model.as_only_seed, observation).prototype[0]
    for index, row in enumerate(model.advice):
        target, vote = named[:, index], row.as_vote(np.datetime64(0, "h"))
        if vote.kind in slots and not learns(model.policy, vote):
            target = jnp.where(target.any(), target, nearest == slots[vote.kind])
        total += row.vote * (target & vote.in_force(hour, model.site.period_hours))
    return total


def rates(
    model: Model,
    cpu_peak: Array,
    vcpus: Array,
    mem_peak: Array,
    net_kbps: Array,
    memory_gb: Array,
    service: Array,
    earlier_hours: Array,
    hour_of_week: Array,
    *for_advice: Array,
) -> Array:
    """[V] what `recommend` gives before guardrails, if the batch is one cluster. See `arguments`."""
    fine = None
    if cpu_peak.ndim == 3:  # as in the readers, a slot without a sample holds the one before, or the first
        seen, slot = cpu_peak >= 0, jnp.arange(cpu_peak.shape[2])
        source = jnp.maximum(jax.lax.cummax(slot * seen, axis=2), seen.argmax(axis=2, keepdims=True))
        samples = jnp.where(source[..., None] == slot, cpu_peak[:, :, None], 0).sum(axis=3)
        fine, cpu_peak = jnp.moveaxis(samples, 0, -1), jnp.where(seen, cpu_peak, -1).max(axis=2)
    live = ((cpu_peak >= 0) & (vcpus > 0)).T

    def known(values: Array, most: float | None = None) -> Array:
        return jnp.where(live, jnp.clip(jnp.nan_to_num(values.T), 0, most), 0)

    history = history_of(
        known(cpu_peak, 1), live, known(vcpus), known(mem_peak, 1), known(net_kbps), service, 0 * service
    )
    if fine is not None:
        history = history._replace(fine_cpu=jnp.where(live[:, None], fine.clip(0, 1), 0))
    hour = jnp.arange(len(live))[:, None]
    size = jnp.where(hour == jnp.where(live, hour, 0).max(axis=0), history.vcpus, 0).sum(axis=0)
    clock = jnp.full_like(size, hour_of_week % HOURS_PER_WEEK)
    present = Present(size, jnp.nan_to_num(memory_gb).clip(0), clock, live.sum(axis=0) + earlier_hours)
    forecast = model.policy.rates(model.parameters, history.last(model.policy.history_hours), present)
    if model.risk.level == "service":
        forecast = pool_by_service(forecast, size * live[-PRESENT_HOURS:].any(axis=0), service)
    if model.advice:
        forecast = advised(forecast, _tally(model, history, present, *for_advice))
    rate = jnp.broadcast_to(forecast.rate(jnp.float32(model.caution.value), model.floor_from), size.shape)
    return jnp.where(live.any(axis=0), rate, 1)


def _signature(model: Model) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "written_by": f"protorail-jax {__version__}, jax {jax.__version__}",
        "jax_version": jax.__version__,
        "loads_with": LOADS_WITH,
        "call": "jax.export.deserialize(bytearray(file)).call(*arguments)",
        "batch": "The VMs of one cluster: a rate depends on the load of the VM's cluster and service too",
        "arguments": [argument._asdict() for argument in arguments(model)],
        "result": Argument(
            "rate", ("vms",), "float32", "The share of its vCPUs that each VM reserves"
        )._asdict(),
        "platforms": PLATFORMS,
        "model": model.id,
        "policy": model.name,
        "caution": model.caution.value,
        "risk": model.risk.risk,
        "level": model.risk.level,
        "period_hours": model.site.period_hours,
        "data": model.origin._asdict(),
        "warnings": model.caveats(),
        "advice": [row._asdict() for row in model.advice],
    }


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """JAX would note this machine's file names beside each operation."""
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, before)


def paths_of(out: Path) -> tuple[Path, Path]:
    """Of the function and its signature. A folder as `out` gets them under the default name."""
    out = out / DEFAULT_NAME if out.is_dir() else out
    return out, out.with_name(f"{out.name}.json")


def export(model: Model, out: Path) -> tuple[Path, Path]:
    """Writes the function and its signature to `out`, a file or a folder, and returns their paths."""
    (vms,) = jax.export.symbolic_shape("vms")
    specs = [
        jax.ShapeDtypeStruct([vms if axis == "vms" else axis for axis in argument.shape], argument.dtype)
        for argument in arguments(model)
    ]
    # Accelerators would otherwise round the products.
    with jax.default_matmul_precision("highest"), _without_source_paths():
        exported = jax.export.export(jax.jit(functools.partial(rates, model)), platforms=PLATFORMS)(*specs)
    out, signature = paths_of(out)
    with files.together(out.parent, [signature.name, out.name]) as draft:
        (draft / out.name).write_bytes(exported.serialize())
        files.write_json(draft / signature.name, _signature(model))
    return out, signature
