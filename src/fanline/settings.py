"""Settings, read from the environment or `.env`."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import parse_qs, quote, urlsplit

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from fanline.durations import to_milliseconds, to_seconds
from fanline.errors import UsageError
from fanline.retry import Retry
from fanline.sources import NAMESPACE, prefix_of, service_name


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


CommaSeparated = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_commas)]
Seconds = Annotated[float, BeforeValidator(to_seconds), Field(gt=0)]
"""Written with a unit, such as `250ms` or `14d`."""


class EnvironmentSettings(BaseSettings):
    """The base of every group of `FANLINE_` settings."""

    model_config = SettingsConfigDict(
        env_prefix="FANLINE_", env_file=".env", env_ignore_empty=True, extra="ignore", frozen=True
    )

    @classmethod
    def load(cls) -> Self:
        try:
            return cls()
        except ValidationError as invalid:
            # The value is left out, and so is the cause that holds it: it may be a password.
            problem = invalid.errors()[0]
            message = problem["msg"].removeprefix("Value error, ")
            name = f"FANLINE_{str(problem['loc'][0]).upper()}: " if problem["loc"] else ""
            raise UsageError(name + message) from None
        except (OSError, UnicodeError) as error:
            raise UsageError(f"Cannot read .env: {error}. Save it as UTF-8 text.") from error


class AppSetting(EnvironmentSettings):
    app: CommaSeparated = ()
    """Empty if it is not set. `fanline.app.app_entries` says what that means."""


class Settings(AppSetting):
    database_url: str = Field("", repr=False)
    amqp_url: str = Field("", repr=False)
    redis_url: str = Field("", repr=False)
    management_url: str = Field("", repr=False)
    ca_file: Path | None = None
    home: Path | None = None
    namespace: str = ""
    exports: CommaSeparated = ("*",)
    retry_delays: CommaSeparated = ("1s", "2s", "4s", "8s", "16s", "32s")
    relay_poll: Seconds = 0.2
    prepare_statements: bool = True
    api_token: str = Field("", repr=False)
    admin_token: str = Field("", repr=False)
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def amqp_urls(self) -> list[str]:
        """One URL per node of the cluster."""
        return re.split(r"\s*,\s*(?=amqps?://)", self.amqp_url)

    @property
    def has_redis(self) -> bool:
        return self.redis_url != "none"

    @property
    def redis_client_url(self) -> str:
        """With FANLINE_CA_FILE in it, unless it names a file of its own."""
        url = urlsplit(self.redis_url)
        if (
            not url.scheme.startswith("rediss")
            or not self.ca_file
            or "ssl_ca_certs" in parse_qs(url.query)
        ):
            return self.redis_url
        query = f"{url.query}&ssl_ca_certs={quote(str(self.ca_file))}"
        return url._replace(query=query.lstrip("&")).geturl()

    @property
    def default_retry(self) -> Retry:
        return Retry(tuple(map(to_milliseconds, self.retry_delays)))

    @field_validator("ca_file")
    @classmethod
    def _holds_certificates(cls, file: Path | None) -> Path | None:
        if file is None:
            return None
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
        except OSError as error:
            cause = "It holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise ValueError(f"{cause}. Name a PEM file of certificate authorities.") from None
        return file.absolute()

    @field_validator("retry_delays")
    @classmethod
    def _are_delays(cls, delays: tuple[str, ...]) -> tuple[str, ...]:
        if not Retry.after(*delays).delays_ms:
            raise ValueError("Give at least one delay, such as 1s,2s,4s.")
        return delays

    @field_validator("namespace")
    @classmethod
    def _is_prefix(cls, namespace: str) -> str:
        if not re.fullmatch(NAMESPACE, namespace):
            raise ValueError("Use up to 64 letters, digits and `_.:-`, other than `amq`.")
        return namespace

    @model_validator(mode="after")
    def _names_all_servers_or_none(self) -> Self:
        urls = {"DATABASE": self.database_url, "AMQP": self.amqp_url, "REDIS": self.redis_url}
        missing = [f"FANLINE_{name}_URL" for name, url in urls.items() if not url]
        if 0 < len(missing) < len(urls):
            raise ValueError(
                f"Set {' and '.join(missing)} too, or unset all three URLs to use the embedded "
                "servers."
            )
        if not missing:
            for url in self.amqp_urls:
                _check_url("AMQP", url, ("amqp", "amqps"))
            if self.has_redis:
                _check_redis_url(self.redis_url)
        return self

    @property
    def prefix(self) -> str:
        """What stands before every exchange, queue and Redis key."""
        return prefix_of(self.namespace)

    @property
    def service(self) -> str:
        """This installation's name to other services. It is empty without a namespace."""
        return service_name(self.namespace)


def check_host(name: str, host: str) -> None:
    """On such a name a resolver raises what no client takes for a failed connection."""
    try:
        host.encode("idna")
    except UnicodeError:
        raise UsageError(
            f"FANLINE_{name}_URL has a host name with an empty, overlong or invalid part. Look "
            "for a doubled dot, or a variable that was not filled in."
        ) from None


def _check_url(name: str, url: str, schemes: tuple[str, ...]) -> None:
    try:
        is_url = (parts := urlsplit(url)).scheme in schemes and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url:
        raise ValueError(
            f"FANLINE_{name}_URL must look like {schemes[0]}://user:password@host:port, with "
            "special characters in the password percent-encoded."
        )
    check_host(name, parts.hostname or "")


def _check_redis_url(url: str) -> None:
    if not re.match(r"rediss?\+sentinel://", url):
        return _check_url("REDIS", url, ("redis", "rediss", "unix"))
    parts = urlsplit(url)
    for host in parts.netloc.rpartition("@")[2].split(","):
        _check_url("REDIS", f"redis://{host}", ("redis",))
    if not re.fullmatch(r"/[^/]+(/[0-9]+)?", parts.path):
        raise ValueError(
            "FANLINE_REDIS_URL must look like redis+sentinel://:password@host,host:port/SERVICE."
        )
    return None
