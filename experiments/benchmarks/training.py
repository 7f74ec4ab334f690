"""Training `protorail`, all seeds at once, against the same model in eager PyTorch, seed after seed."""

import math
from typing import Any, cast

import jax
import numpy as np
import torch
from torch.nn import functional

from experiments.benchmarks.timing import Row, timed
from protorail_jax.core.arrays import Array
from protorail_jax.learning import full_loss
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.host_loss import HostLoss
from protorail_jax.learning.inference import of_seed
from protorail_jax.learning.prototype_policy import PrototypePolicy
from protorail_jax.learning.prototype_rules import UNVOTED_DIVERSITY
from protorail_jax.learning.trainer import Trainer, init_seeds, train_until
from protorail_jax.model.heads import LEVEL_SCALE, MixtureHead
from protorail_jax.model.prototypes import Params
from protorail_jax.policy import Task
from protorail_jax.settings import ModelOptions, SiteOptions
from protorail_jax.telemetry.synthetic import synthetic_trace


def _tensor(values: Array) -> torch.Tensor:
    return torch.from_numpy(np.array(values))


class TorchModel(torch.nn.Module):
    """Starts from a JAX model's weights. It leaves out spare slots and gates, which favours PyTorch."""

    def __init__(self, trainer: Trainer, params: Params) -> None:
        super().__init__()
        self.trainer, live = trainer, slice(trainer.prototypes)
        # Linen numbers layers as they are constructed, which is from the output inward.
        layers = [params.encoder["params"][f"Dense_{index}"] for index in (2, 1, 0)]
        self.kernels = torch.nn.ParameterList(_tensor(layer["kernel"].T).contiguous() for layer in layers)
        self.biases = torch.nn.ParameterList(_tensor(layer["bias"]) for layer in layers)
        # Kinds have signatures of their own, and share one learned point.
        signatures, points = np.split(params.prototypes[live], [trainer.encoder.kind_size], axis=1)
        self.read = torch.ones(self.kernels[0].shape[1])
        self.read[list(trainer.encoder.ignored)] = 0
        head = points[0], signatures, params.weights[live], params.bias
        self.head = torch.nn.ParameterList(map(_tensor, head))

    def forward(self, summary: torch.Tensor, signature: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits, and the squared distances between signatures."""
        hidden, encoder, (point, centres, weights, bias) = (
            summary * self.read,
            self.trainer.encoder,
            self.head,
        )
        for kernel, offset, activation in zip(
            self.kernels, self.biases, (torch.relu, torch.relu, torch.tanh), strict=True
        ):
            hidden = activation(functional.linear(hidden, kernel, offset))
        learned, apart = encoder.learned_scale * hidden, (signature[:, None] - centres).square().sum(dim=-1)
        distances = apart.detach() + (learned - point).square().sum(dim=-1, keepdim=True)
        own = weights[:, 0] + torch.cat([signature, learned], dim=1) @ weights[:, 1:-1].T
        shares = (-MixtureHead.sharpness * apart.detach()).softmax(dim=1)
        return bias + LEVEL_SCALE * (shares * (own - weights[:, -1] * distances)).sum(dim=1), apart

    def loss(
        self, observed: tuple[torch.Tensor, ...], target: torch.Tensor, size: torch.Tensor, host: HostLoss
    ) -> torch.Tensor:
        logits, distances = self(*observed)
        least, nearest = distances.min(dim=1)
        members = torch.bincount(nearest)
        representative = (least / members[nearest]).sum() / (members > 0).sum()
        diversity = -UNVOTED_DIVERSITY * functional.pdist(self.head[1]).square().mean()
        size = (size / size.mean()).view(-1, host.group_size)
        reserved, used = ((share.view(size.shape) * size).sum(dim=1) for share in (logits.sigmoid(), target))
        overflow = functional.softplus(used - reserved, beta=1 / host.softness)
        imitation = (reserved + host.price * overflow).sum() / size.numel()
        w1, w2, w3, w4 = map(float, self.trainer.weights)
        return w1 * representative + w2 * diversity + w3 * distances.min(dim=0).values.mean() + w4 * imitation


def _train_torch(model: TorchModel, examples: Examples, host: HostLoss, steps: int) -> TorchModel:
    trainer = model.trainer
    summary, target, size, ranked, count, pool, _, _, signature = cast(Any, examples)  # torch tensors
    parts: list[dict[str, Any]] = [
        {"params": [*model.kernels, *model.biases]},
        {"params": list(model.head), "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(parts, betas=(0.9, 0.99), weight_decay=trainer.weight_decay, fused=True)
    groups = trainer.batch_size // host.group_size
    for step in range(steps):
        time = (pool[torch.randint(len(pool), (groups,))] // size.shape[1]).repeat_interleave(host.group_size)
        entity = ranked[time, (torch.rand(len(time)) * count[time]).long()]
        noise = (2 * torch.rand(groups, summary.shape[-1]) - 1) * 3**0.5 * host.feature_noise
        observed = summary[time, entity] + noise.repeat_interleave(host.group_size, dim=0)
        any_time = pool[torch.randint(len(pool), (groups,))] // size.shape[1]
        surprised = (torch.rand(groups) < host.surprise).repeat_interleave(host.group_size)
        met = any_time.repeat_interleave(host.group_size)
        met = torch.where(surprised & (size[met, entity] > 0), met, time)
        optimiser.zero_grad()
        model.loss(
            (observed, signature[time, entity]), target[met, entity], size[time, entity], host
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for part in optimiser.param_groups:
            part["lr"] = trainer.learning_rate * (0.55 + 0.45 * math.cos(math.pi * step / trainer.steps))
        optimiser.step()
        model.head[0].data.clamp_(-1, 1)
    return model


def measure(quick: bool) -> list[Row]:
    seeds, vms = (2, 60) if quick else (10, 1250)
    policy, task = (
        PrototypePolicy(options=ModelOptions(steps=20 if quick else None)),
        Task(SiteOptions(placement="repack")),
    )
    fleet = synthetic_trace(vms, days=14).fleet
    trainer, examples = policy.trainer(task), policy.examples(fleet, task)
    host, tensors = trainer.objective, jax.tree.map(_tensor, examples)
    assert isinstance(host, HostLoss)
    fresh, gates = init_seeds(trainer, range(seeds), examples)

    def in_torch(params: Params) -> list[TorchModel]:
        return [TorchModel(trainer, of_seed(params, seed)) for seed in range(seeds)]

    trained, jax_time = timed(lambda: train_until(trainer, fresh, gates, trainer.steps, examples), repeats=1)

    def trial(threads: int) -> float:
        torch.set_num_threads(threads)
        return timed(lambda: _train_torch(in_torch(fresh.params)[0], tensors, host, 20), repeats=3)[1][
            "seconds"
        ]

    # PyTorch is warmed up, and gets the number of threads that suits it.
    torch.set_num_threads(min((1, torch.get_num_threads()), key=trial))
    torch.manual_seed(0)
    rivals, torch_time = timed(
        lambda: [_train_torch(model, tensors, host, trainer.steps) for model in in_torch(fresh.params)],
        repeats=1,
        warm_up=False,
    )

    # The same weights give the same loss, and with batches of their own both train to about the same.
    batch = host.batch(examples, jax.random.key(0), 4096 * host.group_size)
    read = (batch.observation.summary, batch.observation.signature)
    observed, target, size = jax.tree.map(_tensor, (read, batch.target, batch.size))
    state = of_seed(trained, 0)
    loss, _ = full_loss(state.params, trainer, state, batch)
    ours, theirs = (
        [model.loss(observed, target, size, host).item() for model in models]
        for models in (in_torch(trained.params), rivals)
    )
    np.testing.assert_allclose(ours[0], loss, rtol=1e-3)
    np.testing.assert_allclose(np.median(ours), np.median(theirs), rtol=0.5 if quick else 0.05)

    hours = np.arange(168, 336)
    model = policy.fit(fleet, task)
    _, inference_time = timed(lambda: policy.forecast(model, fleet, hours, task), repeats=3)
    benchmark = f"training, {seeds} seeds of {trainer.steps:,} steps"
    return [
        {"benchmark": benchmark, "contender": f"JAX, {jax.default_backend()}", **jax_time},
        {"benchmark": benchmark, "contender": "PyTorch, eager, cpu", **torch_time},
        {
            "benchmark": f"inference from raw history, {vms:,} VMs for a week",
            "contender": f"JAX, {jax.default_backend()}",
            **inference_time,
            "millions_a_second": vms * len(hours) / inference_time["seconds"] / 1e6,
        },
    ]
