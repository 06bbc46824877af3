"""What a deployment must know about fanline, taken from fanline itself."""

from fanline.app import load_consumers
from fanline.producers.app import app as post_service
from tests.support.command_line import loaded_commands

PROCESSES = {
    "serve": "serve",
    "relay": "relay",
    "archiver": "dlq archive",
    "scheduler": "scheduler",
    **dict.fromkeys(post_service.consumers, "consume"),
}
"""Each service's name, and its command."""


def parse(arguments):
    """Returns the command's name and its options, or raises where the real one would."""
    command, names, rest = loaded_commands(), [], list(arguments)
    while hasattr(command, "commands"):
        names.append(rest.pop(0))
        command = command.commands[names[-1]]
    return " ".join(names), command.make_context(names[-1], rest).params


def longest_batch_seconds():
    consumers = load_consumers(post_service.consumers).values()
    return max(handler.timeout for consumer in consumers for handler in consumer.handlers.values())
