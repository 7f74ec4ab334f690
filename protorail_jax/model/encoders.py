"""Trajectory encoders f: from what is known of an entity to a bounded embedding."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from protorail_jax.core.arrays import Array


class Observation(NamedTuple):
    """An encoder's input for B examples. `observe` makes it from VMs' history."""

    summary: Array  # [B, F] features
    sequence: Array | None = None  # [B, steps, channels], for the encoders that read one
    signature: Array | None = None  # [B, 5] the week's levels and daily rhythm, if `kind_size` is set


# The layers that act otherwise in training, and the argument that turns that off.
_OFF_SWITCHES = {nn.Dropout: "deterministic", nn.BatchNorm: "use_running_average"}


def _switched(training: bool, call: Callable[..., Any], arguments: Any, named: Any, context: Any) -> Any:
    """Calls a layer's method. Outside training its switch is forced, since a rate must not be random."""
    switch = _OFF_SWITCHES.get(type(context.module))
    if not switch or context.method_name != "__call__":
        return call(*arguments, **named)
    is_off = not training or any([getattr(context.module, switch), named.get(switch), *arguments[1:2]])
    object.__setattr__(context.module, switch, None)  # linen refuses a value that is given twice
    return call(*arguments[:1], **named | {switch: is_off})


class Encoder(nn.Module):
    """The base of all encoders: maps an Observation to [B, M] embeddings in [-1, 1].

    The bound keeps the diversity loss (Eq. 3) finite. The learned dimensions follow the current load, so
    without anchors or a signature a prototype would stand for a time of day, and not for a kind of workload.
    """

    width: int = 64  # of the hidden layers
    learned: int = 8  # dimensions of the embedding that the network computes
    anchors: int = 0  # leading features that are copied into the embedding
    context: int = 0  # trailing features that a sequence encoder reads beside its sequence
    learned_scale: float = 0.25  # the learned dimensions lie within ± this
    ignored: tuple[int, ...] = ()  # indices of features that it reads as 0
    kind_size: int = 0  # 5 puts the signature first in the embedding; prototypes then differ only there

    reads_sequence = False

    @property
    def training(self) -> bool:
        """True within a training step, where `make_rng("dropout")` gives keys."""
        return self.has_rng("dropout") and not self.is_initializing()

    def read(self, observation: Observation) -> Array:
        """Returns [B, any width] hidden features. A subclass defines it, and may create linen layers.

        Outside `training`, `nn.Dropout` is switched off and `nn.BatchNorm` uses its running averages.
        """
        raise NotImplementedError

    def with_context(self, state: Array, observation: Observation) -> Array:
        context = observation.summary[:, observation.summary.shape[1] - self.context :]
        return nn.relu(nn.Dense(self.width)(jnp.concatenate([state, context], axis=-1)))

    @nn.compact
    def __call__(self, observation: Observation) -> Array:
        if self.ignored:
            unread = np.isin(np.arange(observation.summary.shape[1]), self.ignored)
            observation = observation._replace(summary=jnp.where(unread, 0, observation.summary))
        with nn.intercept_methods(functools.partial(_switched, self.training)):
            learned = self.learned_scale * jnp.tanh(nn.Dense(self.learned)(self.read(observation)))
        parts = [jnp.clip(observation.summary[:, : self.anchors], -1, 1), learned]
        if self.kind_size:
            if observation.signature is None:
                raise ValueError("This encoder tells kinds, so the observation needs its `signature`.")
            parts.insert(0, jnp.asarray(observation.signature))
        return jnp.concatenate(parts, axis=-1)


class SummaryEncoder(Encoder):
    """Encodes the summary features with two dense layers."""

    def read(self, observation: Observation) -> Array:
        return nn.relu(nn.Dense(self.width // 2)(nn.relu(nn.Dense(self.width)(observation.summary))))


class LstmEncoder(Encoder):
    """Encodes the observation's `sequence` with an LSTM."""

    reads_sequence = True

    def read(self, observation: Observation) -> Array:
        states = jnp.asarray(nn.RNN(nn.OptimizedLSTMCell(self.width // 2))(jnp.asarray(observation.sequence)))
        return self.with_context(states[:, -1], observation)


class TransformerEncoder(Encoder):
    """Encodes the observation's `sequence` with one pre-norm block, in which only the newest step attends."""

    reads_sequence = True

    def read(self, observation: Observation) -> Array:
        tokens = nn.Dense(self.width // 2)(observation.sequence)
        tokens += self.param("position", nn.initializers.normal(0.1), tokens.shape[1:])
        normed = nn.LayerNorm()(tokens)
        state = (tokens[:, -1:] + nn.MultiHeadAttention(num_heads=4)(normed[:, -1:], normed))[:, 0]
        state += nn.Dense(state.shape[-1])(nn.relu(nn.Dense(self.width)(nn.LayerNorm()(state))))
        return self.with_context(state, observation)


ENCODERS = {"summary": SummaryEncoder, "lstm": LstmEncoder, "transformer": TransformerEncoder}
