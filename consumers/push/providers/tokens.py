"""The signed, short-lived tokens by which a push service knows us."""

import asyncio
import base64
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fanline.consumers.push.replies import Kind, Verdict
from fanline.consumers.push.settings import PushSettings
from fanline.errors import UsageError


class NoToken(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Token:
    """One token for all sends. A refusal renews it, once it is `renewal_gap` seconds old."""

    def __init__(self, mint: Callable[[], Awaitable[tuple[str, float]]], renewal_gap: int) -> None:
        """`mint` gives a new token, and for how many seconds to use it."""
        self._mint = mint
        self._renewal_gap = renewal_gap
        self._value = ""
        # By the wall clock, which is the one that the service judges a token by.
        self._stale_at = self._renewable_at = 0.0
        self._minting: asyncio.Task[None] | None = None

    async def use(self, request: Callable[[str], Awaitable[Verdict]]) -> Verdict:
        """Makes the request, and once more with a new token if its credentials were refused."""
        try:
            token = await self._current()
            verdict = await request(token)
            if verdict.kind is not Kind.CREDENTIALS:
                return verdict
            if token == self._value and time.time() >= self._renewable_at:
                self._stale_at = 0
            renewed = await self._current()
        except NoToken as refusal:
            return refusal.verdict
        return verdict if renewed == token else await request(renewed)

    async def _current(self) -> str:
        if time.time() >= self._stale_at:
            # All who wait share one attempt, and so its failure too.
            if self._minting is None or self._minting.done():
                self._minting = asyncio.create_task(self._renew())
            await asyncio.shield(self._minting)
        return self._value

    async def _renew(self) -> None:
        self._value, seconds = await self._mint()
        self._stale_at, self._renewable_at = time.time() + seconds, time.time() + self._renewal_gap


def private_key(content: bytes) -> object:
    """From PEM, or from the base64url that Web Push tools print. None if it is neither."""
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if b"-----" in content:
            return load_pem_private_key(content, password=None)
        if len(raw := base64.urlsafe_b64decode(content + b"==")) == 32:
            return ec.derive_private_key(int.from_bytes(raw), ec.SECP256R1())
    return None


def p256_key(settings: PushSettings, name: str) -> ec.EllipticCurvePrivateKey:
    key = private_key(settings.read(name).strip())
    if not (isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP256R1)):
        raise UsageError(
            f"FANLINE_{name.upper()} names no P-256 private key. Use a PEM file without a password."
        )
    return key
