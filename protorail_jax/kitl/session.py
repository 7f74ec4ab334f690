"""The loop for a command: replay --feedback, then ask --expert, and log every answer as it comes."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from protorail_jax.advice.table import Row, save_rows
from protorail_jax.advice.targets import rows_of
from protorail_jax.core.errors import InputError
from protorail_jax.core.text import counted, printable
from protorail_jax.kitl import answers, log, replay
from protorail_jax.kitl.dialogue import Exchange, Labels, Merge, Person, Query, Reply, Source, Split, Undo
from protorail_jax.kitl.query_building import Context
from protorail_jax.kitl.replay import Misfit, Replay, as_logged, asked, digest_of, not_undone, settings_of
from protorail_jax.kitl.scripted import scripted
from protorail_jax.kitl.terminal import Terminal
from protorail_jax.kitl.vm_coach import VmCoach
from protorail_jax.learning.prototype_policy import PrototypePolicy, Trained, has_prototypes
from protorail_jax.policy import Policy, Task
from protorail_jax.settings import ExpertOptions, QueryOptions, RiskOptions, SiteOptions
from protorail_jax.telemetry.trace import Trace

PolicyT = TypeVar("PolicyT", bound=Policy)
RiskT = TypeVar("RiskT", bound=RiskOptions)


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _person_of(options: ExpertOptions) -> Person | None:
    if options.expert != "web":
        return Terminal() if options.by_person else None
    try:
        from protorail_jax.kitl.web import Web
    except ImportError:
        raise InputError('--expert=web needs Flask; install the extra with pip install ".[web]".') from None
    return Web(options.web_port)


def _source_of(options: ExpertOptions) -> Source | None:
    if options.expert == "llm":
        from protorail_jax.kitl.llm import language_model

        return language_model(options)
    if callable(options.expert):
        return options.expert
    return scripted if options.expert or not options.feedback else None


def _coached(policies: Mapping[str, Policy], options: ExpertOptions) -> dict[str, PrototypePolicy]:
    """The policies that take feedback: those with a coach, or else the first prototype policy if asked."""
    able = {name: policy for name, policy in policies.items() if has_prototypes(policy)}
    own = {name: policy for name, policy in able.items() if policy.coach}
    if own or not (options.expert or options.feedback):
        return own
    if not able:
        raise InputError("No policy of this run takes feedback; add protorail_paper_kitl to --policies.")
    return dict([next(iter(able.items()))])


def _who(replies: Iterable[Reply]) -> str:
    return " and ".join(dict.fromkeys(reply.by for reply in replies)) or "nobody"


def _labels(trace: Trace, vms: np.ndarray) -> Labels:
    services = [trace.services[index] if index >= 0 else "" for index in trace.fleet.service[vms]]
    return Labels([trace.vm_ids[vm] for vm in vms], services)


class Session:
    """All the feedback of one command. It checks what it can at once, before any data is read."""

    def __init__(
        self,
        options: ExpertOptions,
        queries: QueryOptions,
        policies: Mapping[str, Policy],
        out: Path | None,
        folds: int = 1,
    ) -> None:
        self.queries, self.folds, self.expert, self.out = queries, folds, options.expert, out
        self.person = _person_of(options)
        self.source = self.person or _source_of(options)
        self.chosen = _coached(policies, options)
        lines = log.read_log(Path(options.feedback)) if options.feedback else []
        self.lines, self.writer = not_undone(lines), log.Writer(out / log.FILE_NAME, lines) if out else None
        self.policies = {name: as_logged(name, policy, self.lines) for name, policy in self.chosen.items()}
        self.unfit: tuple[list[log.Line], str] | None = None  # a released log that cannot replay, and why
        self.carried: tuple[Row, ...] = ()  # its votes
        self.voted: tuple[Row, ...] = ()  # about the last fold's first seed
        self.replies: list[Reply] = []
        if not self.policies and queries != QueryOptions():
            raise InputError("The flags for queries have no effect without --expert; add it.")
        if self.policies and self.writer and self.writer.path.is_dir():
            raise InputError(f"{self.writer.path} is a folder, but the log goes there; choose another --out.")
        with self._else_carried_over():
            for line in self.lines:
                self._check(line)

    @contextlib.contextmanager
    def _else_carried_over(self) -> Iterator[None]:
        """A released log came with no advice.csv, so where it does not fit, its votes become advice."""
        try:
            yield
        except Misfit as misfit:
            if any(line.entry["format_version"] > 1 for line in self.lines):
                raise
            self.unfit, self.lines, self.policies = (self.lines, misfit.reason), [], self.chosen
            if self.writer:
                self.writer.replayed = []

    def _check(self, line: log.Line) -> None:
        name, fold, logged = (line.entry[field] for field in ("policy", "fold", "settings"))
        if name not in self.policies:
            raise Misfit(line, f"it is about {name}, not {', '.join(self.policies)}", "train that policy")
        if not 0 <= fold < self.folds:
            raise Misfit(line, f"it is about fold {fold}, counted from 0", "use the log's --folds")
        if logged.get("kinds", False) != self.policies[name].rule.tells_kinds:
            raise Misfit(line, "it was made with other prototypes", "leave out --checkpoint")
        for flag, value in settings_of(self.policies[name], self.queries).items():
            if logged.get(flag, value) != value:
                raise Misfit(line, f"it was made with --{flag}={logged[flag]}, not {value}", "use the same")

    def seeded(self, risk: RiskT) -> RiskT:
        """`risk`, with one seed if a person answers: each seed has its own prototypes to ask about."""
        by_person = self.person or any(line.entry["by"] in ("terminal", "web") for line in self.lines)
        if by_person and risk.seeds > 1 and all(line.entry["seed"] == risk.seed for line in self.lines):
            _tell(f"note: a person's answers fit one model, so this run has 1 seed, not {risk.seeds}.")
            risk = dataclasses.replace(risk, seeds=1)
        with self._else_carried_over():
            for line in self.lines:
                if (seed := line.entry["seed"]) not in risk.seed_numbers:
                    raise Misfit(line, f"it is about seed {seed}", "use the log's --seeds and --seed")
        if self.person and (models := risk.seeds * self.folds * len(self.policies)) > 1:
            each = f"up to {self.queries.query_budget} times each"
            _tell(f"note: you will be asked about {models} models, {each}; `stop` ends that.")
        return risk

    def carried_over(self, trace: Trace, site: SiteOptions, ends: Sequence[int]) -> tuple[Row, ...]:
        """Checks the log against each fold's training hours. Returns any advice that stands in for it."""

        @functools.cache
        def digest(name: str, fold: int) -> str:
            return digest_of(self.policies[name].examples(trace.fleet.before(ends[fold]), Task(site)))

        remedy = "use the same command, --data, --until and --period_hours, or give --advice its votes"
        with self._else_carried_over():
            for line in self.lines:
                if line.entry["data"] != digest(line.entry["policy"], line.entry["fold"]):
                    raise Misfit(line, "it was made on other training data", remedy)
        if self.unfit:
            lines, reason = self.unfit
            self.carried, lost = replay.as_advice(lines, trace)
            become = f"Its votes on {counted(len(self.carried), 'VM')} become advice."
            _tell(f"warning: --feedback cannot be replayed, since {reason}. {become}")
            for text in lost:
                _tell(f"warning: not carried over from {text}")
        return self.carried

    def attach(self, name: str, policy: PolicyT, trace: Trace) -> PolicyT:
        """`policy`, with this session as its coach if it takes feedback."""
        if name not in self.policies:
            return policy
        coach = functools.partial(self._coach, name, trace, itertools.count())
        return cast(PolicyT, dataclasses.replace(self.policies[name], coach=coach))

    def _coach(self, name: str, trace: Trace, folds: Iterator[int], *training: Any) -> Trained:
        """A Coach, once `attach` has bound the first three arguments."""
        fresh, examples, past, task = training
        fold, data, labels = next(folds), digest_of(examples), _labels(trace, fresh.vms)
        entities = dict.fromkeys(trace.vm_ids, -1) | {vm: entity for entity, vm in enumerate(labels.vms)}
        lines = [line for line in self.lines if (line.entry["policy"], line.entry["fold"]) == (name, fold)]
        logged, person = Replay(lines, entities), self.person
        if person:
            person.labels, person.subject = labels, name + f", fold {fold}" * (self.folds > 1)
            person.is_last_model = (name, fold + 1, 1) == ([*self.policies][-1], self.folds, len(task.seeds))

        def write(query: Query, reply: Reply) -> None:
            if self.writer:
                self.writer.append(
                    {"policy": name, "fold": fold, "seed": query.seed, "step": query.step}
                    | {"query": asked(query, labels), "answer": answers.text_of(reply.commands)}
                    | {"by": reply.by, **({"problem": reply.problem} if reply.problem else {})}
                    | {"data": data, "settings": settings_of(self.policies[name], self.queries)}
                )

        def answer(query: Query) -> Reply | None:
            if reply := logged.reply(query):
                return reply
            if not self.source or (reply := self.source(query)) is None:
                return None
            if query.number > 1 or not reply.undoes:
                write(query, reply)
            if reply.problem:
                _tell(f"warning: query {query.number} of seed {query.seed} got no feedback: {reply.problem}.")
            return reply

        def undoes_last(last: Exchange) -> bool:
            logged.check_spent()
            if undoes := bool(person and person.undoes_last(last)):
                write(last.query, Reply((Undo(),), self.expert))
            return undoes

        context = Context(
            entities=entities, logged=logged.next_items, undoes_last=undoes_last if person else None
        )
        try:
            trained, exchanges = VmCoach(answer, self.queries).run(fresh, examples, past, task, context)
        except BaseException:
            if person:
                person.close()
            raise
        logged.check_spent()
        self.replies += [exchange.reply for exchange in exchanges]
        by = _who(reply for query, reply, _ in exchanges if query.seed == task.seeds[0])
        self.voted = rows_of(trained.votes[0], trace, f"by {by}")
        return trained

    def finish(self, advice: tuple[Row, ...]) -> list[str]:
        """Completes the log, and says who answered what. The run's `advice` is saved with any new votes."""
        if self.person:
            self.person.close()
        if not (self.policies and self.writer and self.out):
            return []
        self.writer.start()
        kinds = collections.Counter(type(command) for reply in self.replies for command in reply.commands)
        by = _who(self.replies)
        unusable = sum(bool(reply.problem) for reply in self.replies)
        counts = {"queries": len(self.replies), "replayed": len(self.lines), "unusable replies": unusable}
        counts |= {"merges": kinds[Merge], "splits": kinds[Split]}
        tally = ", ".join(f"{what} {count}" for what, count in counts.items() if count or what == "queries")
        lines = [f"Feedback to {', '.join(self.policies)} by {by}: {tally}. Log: {self.writer.path}"]
        if self.carried or self.voted:
            saved = save_rows(advice + self.voted, self.out)
            lines.append(f"The votes, for --advice in a later training: {saved}")
        return lines
