"""Puts an imported device through the same checks as one that is registered over HTTP."""

from typing import Any

import msgspec

from fanline.consumers.push.providers import OPTION_NAMES, check_device
from fanline.errors import UsageError
from fanline.producers.imports.values import is_null
from fanline.producers.url_guard import Allowlist
from fanline.text import one_line

_OPTIONS = msgspec.json.Decoder(dict[str, str | None])


class DeviceCheck:
    def __init__(self) -> None:
        self._allowlist = Allowlist.load()

    def __call__(self, row: list[Any]) -> list[Any] | str:
        """Folds the options that have columns of their own into the JSON ones."""
        line, user_id, provider, address, as_json, *loose = row
        try:
            options = {} if is_null(as_json or "") else _OPTIONS.decode(as_json)
        except (msgspec.DecodeError, RecursionError):
            return "options is not a JSON object of strings"
        for name, value in zip(OPTION_NAMES, loose, strict=True):
            if not is_null(value or ""):
                options[name] = value
        try:
            device = check_device(provider, address, options, self._allowlist)
        except UsageError as refusal:
            return one_line(refusal)
        return [line, user_id, *device]
