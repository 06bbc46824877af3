"""A transaction on Django's connection: the outermost `atomic` block of the handler's thread."""

from contextlib import suppress
from typing import Any

from django.db import Error, connections, transaction

from fanline.django import connections as django_support
from fanline.errors import UsageError
from fanline.worker.threads import Threads
from fanline.worker.transactions.base import InThread


class Atomic(InThread):
    def __init__(self, threads: Threads, alias: str) -> None:
        super().__init__(threads)
        self._alias = alias
        self._atomic: Any = None

    @property
    def ended(self) -> bool:
        return bool(self.db.needs_rollback or self.db.closed_in_transaction)

    def _begin(self) -> Any:
        if not django_support.is_set_up():
            raise UsageError('orm="django" needs Django\'s settings. Set DJANGO_SETTINGS_MODULE.')
        if self._alias not in connections:
            raise UsageError(f"Django has no database {self._alias!r}. Name a key of DATABASES.")
        django_support.tidy_up()
        self.db = connections[self._alias]
        if self.db.vendor != "postgresql" or not self.db.settings_dict["AUTOCOMMIT"]:
            raise UsageError(
                f"Django's database {self._alias!r} cannot hold the inbox. Point it at the "
                "PostgreSQL database of FANLINE_DATABASE_URL, and leave AUTOCOMMIT on."
            )
        atomic = transaction.atomic(self._alias)
        atomic.__enter__()
        self._atomic = atomic
        return self.db.connection

    def _commit(self) -> None:
        # Django would run the hooks inside the commit, and skip the batch's rest after an error.
        hooks, self.db.run_on_commit = self.db.run_on_commit, []
        atomic, self._atomic = self._atomic, None
        atomic.__exit__(None, None, None)
        self.hooks = [hook for _savepoints, hook, _robust in hooks]

    def _close(self, reconnect: bool = False) -> None:
        atomic, self._atomic = self._atomic, None
        if atomic:
            self.db.needs_rollback = True
            with suppress(Error):  # A lost connection, which is closed below.
                atomic.__exit__(None, None, None)
        with suppress(Error):
            if reconnect and self.db:
                self.db.close()
