"""Another team's queues and consumers, on plain pika."""

import threading
from contextlib import contextmanager

import pika


class Outside:
    def __init__(self, url):
        self.url = url

    @contextmanager
    def channel(self):
        with pika.BlockingConnection(pika.URLParameters(self.url)) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            yield channel

    def declare(self, *queues, dead="parked", **arguments):
        onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
        with self.channel() as channel:
            channel.queue_declare(dead, durable=True)
            for queue in queues:
                channel.queue_declare(queue, durable=True, arguments=onward | arguments)

    def send(self, queue, *bodies, **properties):
        with self.channel() as channel:
            for body in bodies:
                channel.basic_publish("", queue, body, pika.BasicProperties(**properties))

    def take(self, queue, *, reject=False):
        """All that it holds, as properties and bodies."""
        taken = []
        with self.channel() as channel:
            while (got := channel.basic_get(queue, auto_ack=not reject))[0]:
                taken.append(got[1:])
                if reject:
                    channel.basic_reject(got[0].delivery_tag, requeue=False)
        return taken

    @contextmanager
    def consuming(self, queue, accepts):
        """Yields the bodies that it has accepted. It rejects the others."""
        accepted, ready, stop = [], threading.Event(), threading.Event()

        def handle(channel, method, _, body):
            if accepts(body):
                accepted.append(body)
                channel.basic_ack(method.delivery_tag)
            else:
                channel.basic_reject(method.delivery_tag, requeue=False)

        def work():
            with self.channel() as channel:
                channel.basic_consume(queue, handle)
                ready.set()
                while not stop.is_set():
                    channel.connection.process_data_events(0.05)

        (thread := threading.Thread(target=work)).start()
        try:
            assert ready.wait(30)
            yield accepted
        finally:
            stop.set()
            thread.join()
