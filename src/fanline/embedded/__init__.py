"""Real PostgreSQL, RabbitMQ and Redis servers that need neither Docker nor root."""

from fanline.embedded.home import Embedded
from fanline.embedded.state import Urls

__all__ = ["Embedded", "Urls"]
