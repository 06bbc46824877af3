"""The push worker's settings. FANLINE_PUSH_ALLOW_HOSTS is in `fanline.producers.url_guard`."""

import ssl
from pathlib import Path
from typing import Annotated

import certifi
from pydantic import Field, HttpUrl

from fanline.errors import UsageError
from fanline.settings import EnvironmentSettings, Seconds

_MAX_KEY_FILE_BYTES = 64 * 1024


class PushSettings(EnvironmentSettings):
    push_max_age: Seconds = 24 * 3600
    push_timeout: Annotated[Seconds, Field(le=30)] = 15
    push_ca_file: Path | None = None

    push_vapid_key_file: Path | None = None
    push_vapid_subject: str = ""

    push_fcm_key_file: Path | None = None
    push_fcm_url: HttpUrl = HttpUrl("https://fcm.googleapis.com")

    push_apns_key_file: Path | None = None
    push_apns_key_id: str = ""
    push_apns_sandbox_key_file: Path | None = None
    push_apns_sandbox_key_id: str = ""
    push_apns_team_id: str = ""
    push_apns_topic: str = ""
    push_apns_url: HttpUrl = HttpUrl("https://api.push.apple.com")
    push_apns_sandbox_url: HttpUrl = HttpUrl("https://api.sandbox.push.apple.com")

    def has_all(self, *names: str) -> bool:
        """Whether a provider is set up. Half of its settings are a mistake."""
        missing = [f"FANLINE_PUSH_{n.upper()}" for n in names if not getattr(self, f"push_{n}")]
        if 0 < len(missing) < len(names):
            raise UsageError(f"Set {' and '.join(missing)} too, or none of that provider's.")
        return not missing

    def read(self, name: str) -> bytes:
        """The file that this setting names."""
        try:
            with Path(getattr(self, name)).expanduser().open("rb") as file:
                return file.read(_MAX_KEY_FILE_BYTES)
        except OSError as error:  # The value is left out: it may be the key, set by mistake.
            raise UsageError(
                f"FANLINE_{name.upper()}: {error.strerror}. Set it to the path of the key's file."
            ) from None

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.load_verify_locations(certifi.where())  # A slim image may have no authorities.
        if self.push_ca_file:
            try:
                context.load_verify_locations(self.push_ca_file)
            except OSError as error:
                raise UsageError(
                    f"FANLINE_PUSH_CA_FILE: {error.strerror}. Set it to a file of PEM certificates."
                ) from error
        return context
