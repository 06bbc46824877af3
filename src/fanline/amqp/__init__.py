"""Talks to RabbitMQ: the connection, the publisher, subscriptions and the management API."""
