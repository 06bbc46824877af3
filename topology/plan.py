"""Compares the broker and the subscriptions with what the consumers need, and changes nothing."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fanline import Consumer
from fanline.amqp.connection import Broker
from fanline.amqp.entities import MIGRATE, Entity, Exchange, Mismatch, shown
from fanline.amqp.management import Management, NoAnswer
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.store import consumers, replacements
from fanline.text import one_line
from fanline.topology import identity, policies
from fanline.topology.layout import Layout, Part

_DECLARE = "Run `fanline topology declare`."
_HELD_BEFORE = 35  # The seconds for which a delivery may wait in a worker before it runs.
_OWN_QUEUE = re.compile(r"([\w-]+)\.(?:vip|worker|retry\.\d+(?:ms|s|m))")

_COLLECTIONS = ("exchanges", "queues", "policies", "operator-policies")

Action = Literal["create", "replace", "remove", "change", "keep"]
_Listed = Mapping[str, Mapping[str, Mapping[str, Any]]]
"""The HTTP API's rows by collection, and then by name."""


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


async def plan(
    settings: Settings, db: Connection, broker: Broker, app: Collection[Consumer]
) -> Plan:
    """For the app's consumers and the registered ones."""
    layout, api = Layout(settings.prefix), Management(settings)
    await identity.check(db, broker, layout)
    wanted = consumers.combined(await consumers.active(db), app, settings.default_retry)
    retired, unfinished = await consumers.retired(db), await replacements.unfinished(db)
    parts = [part.without(unfinished) for part in layout.parts(wanted)]
    entities = [entity for part in parts for entity in part.entities]
    present = [entity for entity in entities if await broker.exists(entity)]
    absent = [entity.key for entity in entities if entity not in present]

    found = list(_subscriptions(app, await consumers.subscriptions(db), retired))
    for noun, name in unfinished:
        problem = f"The replacement of the {noun} {name} has not finished."
        found.append(Difference("replace", noun, name, problem, MIGRATE))
    found += [_missing(noun, name) for noun, name in absent]
    try:
        listed = {collection: await api.listing(collection) for collection in _COLLECTIONS}
        bound = await api.bindings_from(each.name for each in present if isinstance(each, Exchange))
    except NoAnswer as error:
        for entity in present:
            found += await _arguments(broker, entity, [])
        return Plan(found, f"Bindings, policies and leftover queues were not checked. {error}")

    held = {
        layout.lane(each.name, vip=vip): max(h.timeout for h in each.handlers.values())
        + _HELD_BEFORE
        for each in app
        for vip in (True, False)
    }
    for entity in present:
        if described := listed[f"{entity.noun}s"].get(entity.name):
            if mismatches := Mismatch.from_api(entity, described):
                found += await _arguments(broker, entity, mismatches)
            found += _policies(entity, described, listed, broker.version, held.get(entity.name, 0))
    # A missing queue's bindings go without saying.
    for part in [part.without(absent) for part in parts]:
        found += [_missing("binding", str(each)) for each in part.bindings if each not in bound]
    for binding in layout.shortcuts([each.name for each in wanted], bound):
        problem = f"The binding {binding} bypasses the lanes, so events can arrive twice."
        found.append(Difference("remove", "binding", str(binding), problem, _DECLARE))
    used = {consumer.name: consumer.retry_tiers_ms(settings.default_retry) for consumer in app}
    for each in wanted:
        for delay in sorted(each.tiers_ms.difference(used.get(each.name, each.tiers_ms))):
            name = layout.retry_queue(each.name, delay)
            problem = f"The queue {name} is left over from a delay that no handler uses."
            found.append(Difference("keep", "queue", name, problem, "It stays, for older workers."))
    found += _left_over(layout, layout.parts(wanted), retired, listed)
    return Plan(found, "")


def _missing(kind: str, name: str) -> Difference:
    return Difference("create", kind, name, f"The {kind} {name} is missing.", _DECLARE)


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
            problem = (
                f"The consumer {name} is subscribed to {event_type} but has no handler for it, so "
                "its workers park those events for ever."
            )
            retire = f"fanline consumers retire {name} --type {shlex.quote(event_type)}"
            remedy = f"Deploy the handler, or run `{retire}`."
            yield Difference("remove", "subscription", name, problem, remedy, found=event_type)


async def _arguments(broker: Broker, entity: Entity, listed: list[Mismatch]) -> list[Difference]:
    # Declaring what exists changes nothing, and tells whether the broker minds the difference.
    first = await broker.declare(entity)
    return [
        Difference("replace", *entity.key, m.problem, MIGRATE, m.argument, m.found, m.wanted)
        for m in (listed or [first] if first else [])
    ]


def _policies(
    entity: Entity, described: Mapping[str, Any], listed: _Listed, version: str, held: float
) -> Iterator[Difference]:
    def definition(collection: str, field: str) -> Any:
        return listed[collection].get(described.get(field) or "", {}).get("definition", {})

    operators = definition("operator-policies", "operator_policy")
    effective = described.get("effective_policy_definition") or definition("policies", "policy")
    for key, consequence in policies.harm(entity, effective, version, held).items():
        field = "operator_policy" if operators.get(key) == effective[key] else "policy"
        policy, value = str(described.get(field)), shown(effective[key])
        wanted = shown(entity.arguments.get(f"x-{key}"))
        problem = (
            f"The {field.replace('_', ' ')} {policy} gives the {entity.noun} {entity.name} {key} "
            f"{value}, {consequence}; fanline needs {'it unset' if wanted == 'unset' else wanted}."
        )
        remedy = f"Take {key} out of that policy, or narrow its pattern."
        yield Difference("change", *entity.key, problem, remedy, key, value, wanted)


def _left_over(
    layout: Layout, parts: list[Part], retired: set[str], listed: _Listed
) -> Iterator[Difference]:
    wanted = {queue.name for part in parts for queue in part.queues}
    for name in sorted(listed["queues"].keys() - wanted):
        own = name.startswith(layout.prefix) and _OWN_QUEUE.fullmatch(name, len(layout.prefix))
        # Somebody else's `mail.worker` has neither a row nor an exchange of ours.
        if own and (own[1] in retired or layout.lanes(own[1]) in listed["exchanges"]):
            problem = f"The queue {name} is left over: no consumer needs it."
            remedy = "If its messages can go, delete it."
            yield Difference("keep", "queue", name, problem, remedy)
