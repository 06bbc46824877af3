"""Compares the broker and the subscriptions with what the consumers need, and changes nothing."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fanline import Consumer
from fanline.amqp.connection import Broker
from fanline.amqp.management import Management, NoAnswer
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.store import consumers as registry
from fanline.store import replacements
from fanline.text import one_line
from fanline.topology import identity, policies
from fanline.topology.entities import MIGRATE, declare_one, exists, mismatches, shown
from fanline.topology.layout import Binding, Exchange, Layout, Part, Queue

_DECLARE = "Run `fanline topology declare`."
_OWN_QUEUE = re.compile(r"([\w-]+)\.(?:vip|worker|retry\.\d+(?:ms|s|m))")

Action = Literal["create", "replace", "remove", "change", "keep"]
_ByName = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Difference:
    action: Action
    """`keep` is for what is left over and does no harm."""
    kind: str
    name: str
    problem: str
    remedy: str
    argument: str | None = None
    found: str | None = None
    wanted: str | None = None

    def __str__(self) -> str:
        return one_line(f"{self.problem} {self.remedy}", 2000)


@dataclass(frozen=True)
class Plan:
    differences: list[Difference]
    unchecked: str
    """What could not be looked at, and why. Empty if everything was."""

    @property
    def faults(self) -> list[Difference]:
        return [difference for difference in self.differences if difference.action != "keep"]


@dataclass(frozen=True)
class _Listed:
    """The virtual host as the HTTP API shows it."""

    vhost: str
    things: Mapping[str, _ByName]
    """By noun, then by name."""
    bindings: list[Binding]
    policies: _ByName
    operator_policies: _ByName


async def plan(
    settings: Settings, db: Connection, broker: Broker, app: Collection[Consumer]
) -> Plan:
    """For the app's consumers and the registered ones."""
    layout = Layout(settings.prefix)
    await identity.check(db, broker, layout)
    registered, retired = await registry.active(db), await registry.retired(db)
    consumers = registry.combined(registered, app, settings.default_retry)
    unfinished = await replacements.unfinished(db)
    whole = layout.parts(consumers)
    parts = [part.without(unfinished) for part in whole]
    things = [thing for part in parts for thing in part.things]
    present = [thing for thing in things if await exists(broker, thing)]

    found = list(_subscriptions(app, await registry.subscriptions(db), retired))
    for noun, name in unfinished:
        problem = f"The replacement of the {noun} {name} has not finished."
        found.append(Difference("replace", noun, name, problem, MIGRATE))
    absent = [(thing.noun, thing.name) for thing in things if thing not in present]
    for noun, name in absent:
        found.append(Difference("create", noun, name, f"The {noun} {name} is missing.", _DECLARE))
    try:
        listed = await _list(Management(settings), present)
    except NoAnswer as error:
        for thing in present:
            found += await _arguments(broker, thing, None)
        return Plan(found, f"Bindings, policies and leftover queues were not checked. {error}")

    version = str((broker.raw.server_properties or {}).get("version"))
    for thing in present:
        if described := listed.things[thing.noun].get(thing.name):
            found += await _arguments(broker, thing, described)
            found += _policies(thing, described, listed, version)
    # A missing queue's bindings go without saying.
    found += _missing_bindings([part.without(absent) for part in parts], listed)
    found += _shortcuts(layout, consumers, listed)
    found += _unused_delays(layout, consumers, registry.combined([], app, settings.default_retry))
    found += _left_over(layout, whole, retired, listed)
    return Plan(found, "")


async def _list(api: Management, present: list[Exchange | Queue]) -> _Listed:
    return _Listed(
        api.vhost,
        {noun: await api.listing(f"{noun}s") for noun in (Exchange.noun, Queue.noun)},
        await api.bindings_from(thing.name for thing in present if isinstance(thing, Exchange)),
        await api.listing("policies"),
        await api.listing("operator-policies"),
    )


def _subscriptions(
    app: Collection[Consumer], subscribed: Mapping[str, set[str]], retired: set[str]
) -> Iterator[Difference]:
    for consumer in app:
        name, types = consumer.name, subscribed.get(consumer.name, set())
        if name in retired:
            remedy = (
                "Run `fanline topology declare` to bring it back, or take it out of FANLINE_APP."
            )
            yield Difference("create", "consumer", name, f"The consumer {name} is retired.", remedy)
            continue
        if lacking := sorted(consumer.handlers.keys() - types):
            problem = f"The consumer {name} is not subscribed to {', '.join(lacking)}."
            yield Difference("create", "subscription", name, problem, _DECLARE)
        for event_type in sorted(types - consumer.handlers.keys()):
            yield Difference(
                "remove",
                "subscription",
                name,
                f"The consumer {name} is subscribed to {event_type} but has no handler for it, so "
                "its workers park those events for ever.",
                "Deploy the handler, or run "
                f"`fanline consumers retire {name} --type {shlex.quote(event_type)}`.",
                found=event_type,
            )


async def _arguments(
    broker: Broker, thing: Exchange | Queue, described: Mapping[str, Any] | None
) -> list[Difference]:
    listed = mismatches(thing, described) if described else []
    # Declaring what exists changes nothing, and tells whether the broker minds the difference.
    if (described and not listed) or not (first := await declare_one(broker, thing)):
        return []
    return [
        Difference("replace", m.kind, m.name, m.problem, MIGRATE, m.argument, m.found, m.wanted)
        for m in listed or [first]
    ]


def _policies(
    thing: Exchange | Queue, described: Mapping[str, Any], listed: _Listed, version: str
) -> Iterator[Difference]:
    def definition(among: _ByName, field: str) -> Mapping[str, Any]:
        return dict(among.get(described.get(field) or "", {}).get("definition", {}))

    operators = definition(listed.operator_policies, "operator_policy")
    effective = described.get("effective_policy_definition") or definition(
        listed.policies, "policy"
    )
    for key, consequence in policies.harm(thing, effective, version).items():
        field = "operator_policy" if operators.get(key) == effective[key] else "policy"
        policy, value = str(described.get(field)), shown(effective[key])
        wanted = shown(thing.arguments.get(f"x-{key}"))
        yield Difference(
            "change",
            thing.noun,
            thing.name,
            f"The {field.replace('_', ' ')} {policy} gives the {thing.noun} {thing.name} {key} "
            f"{value}, {consequence}; fanline needs {'it unset' if wanted == 'unset' else wanted}.",
            f"Narrow its pattern, or run `{_rabbitmqctl(f'clear_{field}', listed, policy)}`.",
            key,
            value,
            wanted,
        )


def _missing_bindings(parts: list[Part], listed: _Listed) -> Iterator[Difference]:
    for binding in (binding for part in parts for binding in part.bindings):
        if binding not in listed.bindings:
            problem = f"The binding {binding} is missing."
            yield Difference("create", "binding", str(binding), problem, _DECLARE)


def _shortcuts(
    layout: Layout, consumers: list[registry.Registration], listed: _Listed
) -> Iterator[Difference]:
    for binding in listed.bindings:
        if any(layout.is_shortcut(binding, consumer.name) for consumer in consumers):
            problem = f"The binding {binding} bypasses the lanes, so events can arrive twice."
            yield Difference("remove", "binding", str(binding), problem, _DECLARE)


def _unused_delays(
    layout: Layout, consumers: list[registry.Registration], app: list[registry.Registration]
) -> Iterator[Difference]:
    used = {consumer.name: consumer.tiers_ms for consumer in app}
    for consumer in consumers:
        for delay in sorted(consumer.tiers_ms - used.get(consumer.name, consumer.tiers_ms)):
            name = layout.retry_queue(consumer.name, delay)
            problem = f"The queue {name} is left over from a delay that no handler uses."
            yield Difference("keep", "queue", name, problem, "It stays, for older workers.")


def _left_over(
    layout: Layout, parts: list[Part], retired: set[str], listed: _Listed
) -> Iterator[Difference]:
    wanted = {queue.name for part in parts for queue in part.queues}
    for name in sorted(listed.things[Queue.noun].keys() - wanted):
        own = name.startswith(layout.prefix) and _OWN_QUEUE.fullmatch(name, len(layout.prefix))
        # Somebody else's `mail.worker` has neither a row nor an exchange of ours.
        if own and (own[1] in retired or layout.lanes(own[1]) in listed.things[Exchange.noun]):
            yield Difference(
                "keep",
                "queue",
                name,
                f"The queue {name} is left over: no consumer needs it.",
                f"If its messages can go, run `{_rabbitmqctl('delete_queue', listed, name)}`.",
            )


def _rabbitmqctl(command: str, listed: _Listed, name: str) -> str:
    return shlex.join(["rabbitmqctl", command, "-p", listed.vhost, name])
