"""Real PostgreSQL, RabbitMQ and Redis servers that need neither Docker nor root."""

from operations.embedded.home import Embedded, ServerStatus
from operations.embedded.state import Urls

__all__ = ["Embedded", "ServerStatus", "Urls"]
