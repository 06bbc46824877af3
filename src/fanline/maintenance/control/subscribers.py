"""Gives up on a service that subscribed and is gone."""

from fanline.errors import FanlineError
from fanline.maintenance.monitoring.services import SubscriberStatus, read_services
from fanline.postgres.database import Connection
from fanline.text import one_line


async def find_subscriber(db: Connection, name: str) -> SubscriberStatus:
    services = await read_services(db)
    known = {each.name: each for each in services.subscribers}
    if name in known:
        return known[name]
    remedy = f"These do: {', '.join(known)}." if known else "None does."
    if any(each.name == name for each in services.sources):
        remedy = "It is a source here. To stop reading it, run `fanline consumers retire --type`."
    raise FanlineError(f"No service {one_line(name, 80)!r} subscribes to this one. {remedy}")
