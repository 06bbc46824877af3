"""Does in PostgreSQL what the workers will do, and rolls it back."""

from collections.abc import Collection

from fanline import Consumer
from fanline.maintenance.doctor.finding import Findings, failed, ok
from fanline.postgres import database
from fanline.postgres.queries import fetch
from fanline.settings import Settings
from fanline.store import inbox
from fanline.worker import transactions

_WITHHELD = """
    SELECT relname FROM pg_class WHERE relnamespace = 'fanline'::regnamespace AND CASE relkind
        WHEN 'r' THEN false IN (
            SELECT has_table_privilege(oid, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[])))
        WHEN 'S' THEN NOT has_sequence_privilege(oid, 'USAGE') END
    UNION ALL
    SELECT proname FROM pg_proc
    WHERE pronamespace = 'fanline'::regnamespace AND NOT has_function_privilege(oid, 'EXECUTE')
    ORDER BY 1
"""


async def rehearse(
    settings: Settings, db: database.Connection, app: Collection[Consumer]
) -> Findings:
    if withheld := [name for (name,) in await fetch(db, _WITHHELD)]:
        some = ", ".join(withheld[:5]) + (f" and {len(withheld) - 5} more" * (len(withheld) > 5))
        remedy = "Give it the grants of docs/how-to/servers.md."
        yield failed("worker", f"The role lacks rights on {some}. {remedy}")
        return
    for consumer in app:
        async with database.pool(settings, size=2, writable=True, lent_to=consumer) as pool:
            for handler in set(consumer.handlers.values()):
                if (new := handler.new_transaction) is None:
                    continue
                async with transactions.checked(new, handler.name, pool):
                    rows = inbox.rows(consumer.name, {"doctor": ["doctor"]})
                    transaction = new(pool)
                    try:
                        await transaction.begin(inbox.OPEN_BATCH, rows | {"idle_limit": "30s"})
                    finally:
                        await transaction.close()
    yield ok("worker", "Each handler's transaction can be opened, and can write the inbox.")
