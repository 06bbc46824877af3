"""The pika connection that carries messages."""

from fanline.amqp.connection import Broker as Connection
from fanline.amqp.connection import connected as open_connection

__all__ = ["Connection", "open_connection"]
