"""ProtoRAIL: learn from CPU telemetry how much each VM needs to reserve.

The names in `__all__` are public, as are those of the packages that docs/api.md lists.
They load on first use, so that importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

__all__ = [
    "Fleet",
    "Forecast",
    "History",
    "InputError",
    "Model",
    "Policy",
    "Present",
    "Task",
    "UnsafeError",
    "backtest",
    "collect",
    "export",
    "ingest",
    "load_checkpoint",
    "load_trace",
    "plan",
    "recommend",
    "save_checkpoint",
    "train",
]

if TYPE_CHECKING:
    from protorail_jax.api import (
        Model,
        backtest,
        collect,
        export,
        ingest,
        load_checkpoint,
        load_trace,
        plan,
        recommend,
        save_checkpoint,
        train,
    )
    from protorail_jax.core.errors import InputError, UnsafeError
    from protorail_jax.policy import Fleet, Forecast, History, Policy, Present, Task

_LIGHT = dict.fromkeys(("InputError", "UnsafeError"), "core.errors") | dict.fromkeys(
    ("Fleet", "Forecast", "History", "Policy", "Present", "Task"), "policy"
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LIGHT.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
