"""What fanline asks of a server's certificate, and what it says when one is refused."""

import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def postgres_options(given: Mapping[str, Any], ca_file: Path | None) -> dict[str, str]:
    """libpq's `require` takes any certificate at all, so it is read as `verify-full`."""
    mode = given.get("sslmode") or os.environ.get("PGSSLMODE")
    named = given.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    if mode == "require" or (not mode and (ca_file or named)):
        mode = "verify-full"
    if mode not in ("verify-ca", "verify-full"):
        return {}
    authorities = given.get("sslrootcert") or ca_file or named or _default_authorities()
    return {"sslmode": mode, "sslrootcert": str(authorities)}


def remedy(cause: object, setting: str) -> str:
    """For a connection that failed. The clients share no error class, but do share the word."""
    if "certificate" in str(cause):
        return f"Check FANLINE_CA_FILE, and that the certificate names the host in {setting}."
    return f"Check {setting}, or for the embedded servers run `fanline embedded start`."


def _default_authorities() -> str:
    """libpq's own file, or else the system's, which psycopg's bundled OpenSSL would not find."""
    import certifi

    own = os.path.expanduser("~/.postgresql/root.crt")  # noqa: PTH111 - Path raises without a home.
    if os.access(own, os.R_OK):
        return own
    return ssl.get_default_verify_paths().cafile or certifi.where()
