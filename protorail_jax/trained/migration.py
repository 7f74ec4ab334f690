"""Manifests of earlier formats, in today's."""

from typing import Any

from protorail_jax.learning import Adversarial, PrototypePolicy
from protorail_jax.learning.prototype_policy import Recipe
from protorail_jax.learning.prototype_rules import FixedKinds
from protorail_jax.model.encoders import ENCODERS
from protorail_jax.settings import ModelOptions
from protorail_jax.trained import parts


def _from_format_2(manifest: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 held a prototype policy's flags. Format 1 has no `ignored`: it reads every feature."""
    name, recipe = manifest["options"]["encoder"], Recipe(**manifest["recipe"])
    if name not in ENCODERS:
        raise parts.MissingPartError(f"{name}, which must be in protorail_jax.model.encoders.ENCODERS again")
    ignored = tuple(manifest["encoder"].get("ignored", ()))
    if bool(ignored) == recipe.reads_hour_marks or not all(type(index) is int for index in ignored):
        raise ValueError("its encoder's ignored features are wrong")
    encoder = ENCODERS[name](**manifest["encoder"] | {"ignored": ignored})
    objective = Adversarial() if manifest["policy"] == "protorail_ail" else None
    policy = PrototypePolicy(recipe, ModelOptions(**manifest["options"] | {"encoder": encoder}), objective)
    described = {"policy": parts.describe(policy), "packer": manifest["site"]["packer"]}
    return manifest | {"parts": described, "probe_rates": None, "has_arrays": True}


def _with_rules(part: Any) -> Any:
    """Formats 3 and 4 had flags in place of a prototype rule."""
    if not (isinstance(part, dict) and "fields" in part):
        return part
    fields = {name: _with_rules(held) for name, held in part["fields"].items() if name != "gate_weighs"}
    if part.get("built_in") == "Recipe" and fields.pop("kinds", False):
        fields["rule"] = parts.describe(FixedKinds())
    return part | {"fields": fields}


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """A manifest of any format, as today's."""
    if manifest["format_version"] < 3:
        return _from_format_2(manifest)
    return manifest | {"parts": manifest["parts"] | {"policy": _with_rules(manifest["parts"]["policy"])}}
