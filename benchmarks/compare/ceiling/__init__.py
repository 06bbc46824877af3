"""The SQL and the broker traffic that the job cannot do without, and nothing else.

It has no retries, no time limits, no Redis, no metrics, and no check for a repeat, a deleted post,
a block or a large audience. Its AMQP is bytes on a socket, with up to 500 events in a message, and
its pushes do not pass the broker.
"""
