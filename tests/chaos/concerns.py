"""Asks for the verdict as `fanline status` would, through the same proxies as the processes."""

import asyncio
import time

from fanline.maintenance.monitoring.watching import Watcher

_PATIENCE_SECONDS = 90
# The poison events are rightly dead, and nobody resolves them.
_LASTING = {"dead_letters", "old_dead_letters"}


class Concerns:
    def __init__(self, stage, say):
        given = stage.pipeline.extra_environment
        names = ("database_url", "amqp_url", "redis_url")
        urls = {name: given[f"FANLINE_{name.upper()}"] for name in names}
        self._settings, self._say = stage.pipeline.settings.model_copy(update=urls), say
        self.wrong = []
        """What the verdict got wrong, in words."""

    async def raised(self, *kinds, consumer=None):
        """Returns once one of these holds, so a fault that awaits it has lasted long enough."""

        def holds(found):
            return any(each.kind in kinds and each.consumer == consumer for each in found)

        await self._until(holds, f"Raised {' or '.join(kinds)}")

    async def cleared(self, *, has_dead_letters):
        def is_clear(found):
            kinds = {each.kind for each in found}
            return kinds <= _LASTING and bool(kinds) == has_dead_letters

        await self._until(is_clear, "All cleared but the dead letters")

    async def _until(self, holds, what):
        watcher, began = Watcher(self._settings), time.monotonic()
        while not holds(found := (await watcher.verdict()).concerns):
            if time.monotonic() - began > _PATIENCE_SECONDS:
                self.wrong.append(f"Not so: {what}. It said: {[each.message for each in found]}")
                return
            await asyncio.sleep(1)
        self._say(f"       {what}, after {time.monotonic() - began:.1f} s.")
