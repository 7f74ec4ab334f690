"""The one trainer. Encoder, head, prototype rule, objective and domain are its arguments."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.devices import (
    EFFORTS,
    LIGHT,
    MODERATE,
    OLD_EMITTERS,
    in_threads,
    jit_small_steps,
    joined,
    sharded_vmap,
    split_for_threads,
)
from protorail_jax.core.progress import Progress, Recorder, silent
from protorail_jax.learning import losses
from protorail_jax.learning.examples import Batch, Examples, draw, take
from protorail_jax.learning.losses import Gates, Terms
from protorail_jax.learning.objectives import Objective
from protorail_jax.learning.prototype_rules import FreePrototypes, LearnedKinds
from protorail_jax.model import prototypes
from protorail_jax.model.encoders import Encoder
from protorail_jax.model.heads import QUADRATIC, Head
from protorail_jax.model.prototypes import Params

CHUNK_STEPS = 10  # scanned in one call; the host can report progress or ask a question in between
_CHUNKS_A_REPORT = 10
_MILESTONES = 20  # of a whole training; a Recorder validates and saves at each
_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))
_ONLY_THE_ENCODER: Any = Params._make([True, False, False, False])


class TrainState(NamedTuple):
    """One seed's training state, which `Trainer.step` takes and returns."""

    params: Params
    alive: Array  # [K] bool, which slots hold a prototype
    optimiser: Any  # Adam's state, whose moments are Params too
    objective: Any  # the objective's own state
    step: Array  # [] updates made so far
    key: jax.Array  # raw key data; each step folds in its number, so chunking changes nothing

    def with_prototypes(self, points: Array) -> "TrainState":
        return self._replace(params=self.params._replace(prototypes=points))


class Drawn(NamedTuple):
    """All that one step needs of the examples."""

    batch: Batch
    gates: Gates  # with an action gate for each of the batch's examples
    objective_key: Array


def _by_example(gates: Gates, batch: Batch) -> Gates:
    return gates._replace(action=jnp.asarray(gates.action)[batch.entity])


def _spread_out(embeddings: Array, key: Array, count: int) -> Array:
    """[count, M] of the [B, M] embeddings, by k-means++ seeding."""

    def pick(gap: jax.Array, key: Array) -> tuple[jax.Array, Array]:
        chosen = embeddings[jax.random.categorical(key, jnp.log(gap + 1e-12))]
        return jnp.minimum(gap, jnp.square(embeddings - chosen).sum(axis=-1)), chosen

    return lax.scan(pick, jnp.full(len(embeddings), 1e3), jax.random.split(key, count))[1]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains the prototype model for one seed, through a pure `init` and `step`.

    It is hashable, so equal trainers share their compiled code. `weights` are w1 to w4 of Eq. 8.
    """

    encoder: Encoder
    objective: Objective
    weights: Terms = Terms(0.1, 0.01, 0.1, 1.0)  # noqa: RUF009 (a tuple is immutable)
    prototypes: int = 6  # live at the start
    spare_slots: int = 2  # empty at the start, for prototypes that feedback splits off
    steps: int = 300  # over which the learning rate decays to a tenth
    batch_size: int = 128
    learning_rate: float = 0.01
    weight_decay: float = 0.0  # on the encoder only
    head: Head = QUADRATIC
    rule: FreePrototypes = None  # type: ignore[assignment]  # by default kinds, if the encoder has a signature

    def __post_init__(self) -> None:
        if self.rule is None:
            object.__setattr__(self, "rule", LearnedKinds() if self.encoder.kind_size else FreePrototypes())

    @property
    def slots(self) -> int:
        return (self.prototypes + self.spare_slots) * self.head.has_prototypes

    def init(self, seed: Numeric, examples: Examples) -> TrainState:
        """Returns a fresh state from an integer or a key. Prototypes start at examples' embeddings."""
        is_key = jnp.issubdtype(jnp.result_type(seed), jax.dtypes.prng_key)
        batch_key, encoder_key, prototype_key, weight_key, objective_key, key = jax.random.split(
            seed if is_key else jax.random.key(seed), 6
        )
        batch = take(examples, *draw(examples, batch_key, max(self.batch_size, 4 * self.slots)))
        embeddings, variables = self.encoder.init_with_output(encoder_key, batch.observation)
        alive = jnp.arange(self.slots) < self.prototypes
        points = self.rule.at_start(_spread_out(embeddings, prototype_key, self.slots))
        weights = self.head.init(weight_key, embeddings.shape[1], alive)
        params = Params(variables, points, weights, jnp.zeros(()))
        offset = prototypes.outputs_of(params, alive, embeddings, self.head).logit.mean()
        mean_logit = jax.scipy.special.logit(jnp.clip(batch.target.mean(), 0.02, 0.98))
        params = params._replace(bias=mean_logit - offset)
        objective = self.objective.init(objective_key, batch)
        return TrainState(
            params, alive, _ADAM.init(params), objective, jnp.int32(0), jax.random.key_data(key)
        )

    @final  # training in chunks calls its two halves, so a subclass changes those
    def step(self, state: TrainState, gates: Gates, examples: Examples) -> tuple[TrainState, Terms]:
        """Draws a batch and makes one update on Eq. 11. Returns the new state and the unweighted terms."""
        return self.update(state, *self.draw(state.key, state.step, gates, examples))

    def draw(self, key: jax.Array, step: Array, gates: Gates, examples: Examples) -> Drawn:
        """The batch of this `step`, from the `key` of a TrainState."""
        chex.assert_shape(
            gates.action, examples.size.shape[1:], custom_message="Give a gate for each entity."
        )
        batch_key, objective_key = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(key), step))
        batch = self.objective.batch(examples, batch_key, self.batch_size)
        return Drawn(batch, _by_example(gates, batch), objective_key)

    def update(
        self, state: TrainState, batch: Batch, gates: Gates, objective_key: Array
    ) -> tuple[TrainState, Terms]:
        """One step of Adam on what `draw` gave."""

        def loss_in_training(params: Params) -> tuple[Array, Any]:
            keys = {"dropout": jax.random.fold_in(objective_key, 1)}
            embeddings, new = self.encoder.apply(
                params.encoder, batch.observation, rngs=keys, mutable="batch_stats"
            )
            loss, told = _loss(params, self, state, batch, gates, embeddings)
            return loss, (*told, new)

        gradient, (terms, logits, statistics) = jax.grad(loss_in_training, has_aux=True)(state.params)
        gradient = gradient._replace(prototypes=self.rule.gradient(gradient.prototypes, self.prototypes))
        direction, optimiser = _ADAM.update(gradient, state.optimiser)
        # Outside _ADAM, since a refit rewinds `state.step` and with it the schedule.
        descent = optax.chain(
            optax.add_decayed_weights(self.weight_decay, mask=_ONLY_THE_ENCODER),
            optax.scale(-optax.cosine_decay_schedule(self.learning_rate, self.steps, alpha=0.1)(state.step)),
        )
        updates, _ = descent.update(direction, descent.init(state.params), state.params)
        params = optax.apply_updates(state.params, updates)
        params = params._replace(
            encoder=params.encoder | statistics, prototypes=self.rule.constrained(params.prototypes)
        )
        objective = self.objective.update(state.objective, logits, batch, objective_key)
        return TrainState(params, state.alive, optimiser, objective, state.step + 1, state.key), terms


def gated_loss(
    params: Params, trainer: Trainer, state: TrainState, batch: Batch, gates: Gates
) -> tuple[Array, tuple[Terms, Array]]:
    """Eq. 11: the weighted sum of the four terms, each scaled by the feedback in `gates`.

    Args:
        params: Used in place of `state.params`, so that `jax.grad` can take them.
        trainer: Gives the encoder, head, objective and the terms' weights.
        state: Only `alive` and the objective's state are read. The encoder runs without dropout.
        batch: The B examples to score.

    Returns:
        `(loss, (unweighted terms, [B] logits))`, for `jax.grad(..., has_aux=True)`.
    """
    chex.assert_rank(gates.action, 1)
    embeddings = prototypes.embed(trainer.encoder, params, batch.observation)
    return _loss(params, trainer, state, batch, _by_example(gates, batch), embeddings)


def _loss(
    params: Params, trainer: Trainer, state: TrainState, batch: Batch, gates: Gates, embeddings: Array
) -> tuple[Array, tuple[Terms, Array]]:
    for_head = params._replace(prototypes=trainer.rule.for_imitation(params.prototypes))
    outputs = prototypes.outputs_of(for_head, state.alive, embeddings, trainer.head)
    own = trainer.rule.terms(params.prototypes, state.alive, outputs, gates) if trainer.slots else (0.0,) * 3
    imitation = trainer.rule.imitation(trainer.objective, state.objective, outputs, batch, gates)
    terms = Terms._make([*own, imitation])
    weighted = [weight * jnp.asarray(term) for weight, term in zip(trainer.weights, terms, strict=True)]
    return sum(weighted[1:], weighted[0]), (terms, outputs.logit)


def full_loss(
    params: Params, trainer: Trainer, state: TrainState, batch: Batch
) -> tuple[Array, tuple[Terms, Array]]:
    """Eq. 8: the loss without feedback. It is `gated_loss`, with its arguments and every gate at 1."""
    one_entity = batch._replace(entity=0 * batch.entity)
    return gated_loss(params, trainer, state, one_entity, losses.neutral_gates(trainer.slots, 1))


@jit_small_steps(
    static="trainer", effort=lambda trainer: {} if trainer.encoder.reads_sequence else LIGHT | OLD_EMITTERS
)
def _init_seeds(trainer: Trainer, seeds: Array, examples: Examples) -> tuple[TrainState, Gates]:
    def init(seed: Array, examples: Examples) -> tuple[TrainState, Gates]:
        return trainer.init(seed, examples), losses.neutral_gates(trainer.slots, examples.size.shape[1])

    return sharded_vmap(init)(seeds, examples)


def init_seeds(trainer: Trainer, seeds: Sequence[int], examples: Examples) -> tuple[TrainState, Gates]:
    """Returns `trainer.init` on the `examples`, and neutral gates, stacked over the S `seeds`."""
    return _init_seeds(trainer, np.asarray(seeds, np.int32), examples)


@jit_small_steps(static="trainer", effort=lambda _: EFFORTS["moderate"])
def _draw_chunk(trainer: Trainer, keys: Array, steps: Array, gates: Gates, examples: Examples) -> Drawn:
    def one_seed(own: tuple[jax.Array, Array, Gates], examples: Examples) -> Drawn:
        key, first, gates = own
        steps = first + jnp.arange(CHUNK_STEPS)
        return jax.vmap(lambda step: trainer.draw(key, step, gates, examples))(steps)

    return sharded_vmap(one_seed)((keys, steps, gates), examples)


@jit_small_steps(static="trainer", effort=lambda _: MODERATE)
def _step_chunk(trainer: Trainer, states: TrainState, until: Array, drawn: Drawn) -> tuple[TrainState, Terms]:
    """CHUNK_STEPS more steps for every seed, each up to its own `until` [S]. Terms are [S, steps].

    Drawing is a program of its own, so that examples of another size compile only that smaller one again.
    """

    def one_seed(own: tuple[TrainState, Array, Drawn], _: None) -> tuple[TrainState, Terms]:
        state, until, drawn = own

        def step(state: TrainState, drawn: Drawn) -> tuple[TrainState, Terms]:
            stepped, terms = trainer.update(state, *drawn)
            return optax.tree.where(state.step < until, stepped, state), terms

        return lax.scan(step, state, drawn)

    return sharded_vmap(one_seed)((states, until, drawn), None)


class Stretch(NamedTuple):
    """Some steps of every seed's training."""

    trainer: Trainer
    states: TrainState
    gates: Gates
    until: np.ndarray  # [S]
    examples: Examples
    progress: Progress

    def run(self) -> tuple[TrainState, np.ndarray]:
        """The states after them, and [S, steps, 4] terms, which mean nothing past a seed's `until`."""
        chunks = -(-int((self.until - np.asarray(self.states.step)).max()) // CHUNK_STEPS)
        Group = tuple[TrainState, Gates, Array]

        def train(own: Group, chunks: int) -> tuple[Group, np.ndarray]:
            (states, gates, until), history = own, []
            for _ in range(chunks):
                drawn = _draw_chunk(self.trainer, states.key, states.step, gates, self.examples)
                states, terms = _step_chunk(self.trainer, states, until, drawn)
                history.append(terms)
            return (states, gates, until), np.concatenate([np.stack(each, -1) for each in history], axis=1)

        groups: Sequence[Group] = split_for_threads((self.states, self.gates, self.until))
        terms, seeds = [], len(self.until)
        for start in range(0, chunks, _CHUNKS_A_REPORT):
            stop = min(start + _CHUNKS_A_REPORT, chunks)
            groups, by_group = zip(
                *in_threads(functools.partial(train, chunks=stop - start), groups), strict=True
            )
            terms.append(np.concatenate(by_group)[:seeds])
            self.progress(stop / chunks)
        return joined([group[0] for group in groups], seeds), np.concatenate(terms, axis=1)


def next_milestone(trainer: Trainer, step: np.ndarray) -> np.ndarray:
    """[S] the next step after each `step` at which a Recorder validates and saves."""
    apart = CHUNK_STEPS * -(-trainer.steps // (CHUNK_STEPS * _MILESTONES))
    after = (step // apart + 1) * apart
    return np.where(step < trainer.steps, np.minimum(after, trainer.steps), after)


def train_until(
    trainer: Trainer,
    states: TrainState,
    gates: Gates,
    until: Numeric | Sequence[int],
    examples: Examples,
    progress: Progress = silent,
    record: Recorder | None = None,
) -> TrainState:
    """Trains each seed up to step `until`, a number or [S]."""
    until = np.broadcast_to(np.asarray(until, np.int32), states.step.shape)
    steps = int((until - np.asarray(states.step)).max())
    while (left := int((until - (step := np.asarray(states.step))).max())) > 0:
        stop = np.minimum(next_milestone(trainer, step), until) if record else until

        def report(share: float, left: int = left, stop: np.ndarray = stop) -> None:
            progress(1 - ((1 - share) * left + share * int((until - stop).max())) / steps)

        stretch = Stretch(trainer, states, gates, stop, examples, report)
        states = record(stretch) if record else stretch.run()[0]
    return states


@jit_small_steps(static=("trainer", "count"))
def held_out_batch(trainer: Trainer, examples: Examples, count: int = 0) -> Batch:
    """Drawn as in training, but larger and always the same, so that two models' losses compare."""
    return trainer.objective.batch(examples, jax.random.key(0), count or 8 * trainer.batch_size)


@jit_small_steps(static="trainer")
def held_out_loss(trainer: Trainer, states: TrainState, batch: Batch) -> Array:
    """[S] the imitation term, with no gate."""
    return lax.map(lambda state: full_loss(state.params, trainer, state, batch)[1][0].imitation, states)
