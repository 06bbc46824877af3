"""`python -m benchmarks.compare.ceiling relay|timeline|push|analytics|light`"""

import base64
import hmac
import os
import socket
import sys
import time
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import msgspec
import psycopg
from pika import spec

from benchmarks.compare.ceiling import statements
from benchmarks.compare.ceiling.amqp import Amqp

_PIPELINE = ("timeline", "push", "analytics")
_PACKS_IN_A_BATCH = 4
# More than the latency workload sends while a batch gathers, or gathering would never stop.
_STREAM = 50
_REQUEST = (
    b"POST /hook HTTP/1.1\r\nhost: hook\r\nwebhook-id: %b\r\nwebhook-timestamp: %d\r\n"
    b"webhook-signature: v1,%b\r\ncontent-length: %d\r\n\r\n%b"
)


class Data(msgspec.Struct, gc=False):
    post_id: str = "0"
    author_id: str = "0"
    n: int = 0


class Message(msgspec.Struct, gc=False):
    event_id: str
    data: Data


def connect() -> psycopg.Connection[Any]:
    db = psycopg.connect(os.environ["FANLINE_DATABASE_URL"], autocommit=True, prepare_threshold=0)
    db.execute("SET enable_seqscan = off; SET enable_bitmapscan = off", prepare=False)
    return db


def array(values: Iterable[object]) -> str:
    return "{" + ",".join(map(str, values)) + "}"


def relay(broker: Amqp) -> None:
    db, published, confirmed = connect(), 0, 0
    db.execute("SET synchronous_commit = off; LISTEN fanline_outbox", prepare=False)
    broker.call(spec.Confirm.Select())
    while True:
        with db.transaction():
            bodies = [body for (body,) in db.execute(statements.TAKE, binary=True)]
            broker.publish("posts", bodies)
            published += len(bodies)
            while confirmed < published:
                confirmed = broker.confirmed()
        if not bodies:
            list(db.notifies(timeout=0.2, stop_after=1))


def consume(broker: Amqp, name: str) -> None:
    db, delivered = connect(), 0
    decode = msgspec.json.Decoder(list[Message]).decode
    webhook = urlsplit(os.environ["BENCH_WEBHOOK_URL"])
    hook = socket.create_connection((webhook.hostname, webhook.port))
    broker.call(spec.Basic.Qos(prefetch_count=2 * _PACKS_IN_A_BATCH))
    broker.send(spec.Basic.Consume(queue=name))
    messages: list[Message] = []
    while True:
        streaming = len(messages) >= _STREAM
        bodies = broker.deliveries(gather=_PACKS_IN_A_BATCH if streaming else 1, seconds=0.2)
        messages = [message for body in bodies for message in decode(body)]
        columns = [
            array(message.event_id for message in messages),
            array(message.data.n or message.data.post_id for message in messages),
            array(message.data.author_id for message in messages),
        ]
        cursor = db.execute(statements.CONSUME[name], columns)
        delivered += len(bodies)
        broker.send(spec.Basic.Ack(delivered, multiple=True))
        if name == "push" and (pushes := cursor.fetchall()):
            send(hook, pushes)
            sent = [array(push[0] for push in pushes), array(push[1] for push in pushes)]
            db.execute(statements.RECORD_SENT, sent)


def send(hook: socket.socket, pushes: list[tuple[int, int, int, str, str]]) -> None:
    """Pipelined on one connection."""
    requests, now = [], int(time.time())
    for post, device, author, text, secret in pushes:
        name = b"post-%d-device-%d" % (post, device)
        ids = {"post_id": str(post), "device_id": str(device), "author_id": str(author)}
        body = msgspec.json.encode(ids | {"body": text})
        key = base64.b64decode(secret.removeprefix("whsec_"))
        signature = base64.b64encode(hmac.digest(key, b"%b.%d.%b" % (name, now, body), "sha256"))
        requests.append(_REQUEST % (name, now, signature, len(body), body))
    hook.sendall(b"".join(requests))
    answers = b""
    while answers.count(b"\r\n\r\n") < len(pushes):
        answers += hook.recv(1 << 20)


def main(role: str) -> None:
    broker = Amqp(os.environ["FANLINE_AMQP_URL"])
    broker.call(spec.Exchange.Declare(exchange="posts", type="fanout", durable=True))
    for queue in _PIPELINE if os.environ["BENCH_JOB"] == "pipeline" else ("light",):
        quorum = {"x-queue-type": "quorum"}
        broker.call(spec.Queue.Declare(queue=queue, durable=True, arguments=quorum))
        broker.call(spec.Queue.Bind(queue=queue, exchange="posts"))
    if role == "relay":
        relay(broker)
    else:
        consume(broker, role)


main(sys.argv[1])
