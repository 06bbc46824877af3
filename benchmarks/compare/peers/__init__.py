"""The rivals, and the processes that each runs for each job.

docs/explanation/benchmark-peers.md says why.
"""

from benchmarks.compare.contender import Command, Commands, Contender, Job
from benchmarks.compare.peers import enqueuing

_GEVENT = ("-m", "gevent.monkey", "--module")


def _module(name: str, *arguments: str) -> Command:
    return ("-m", f"{__name__}.{name}", *arguments)


def _celery_worker(queues: str, pool: str, concurrency: int, prefetch: int) -> Command:
    return (
        *(_GEVENT if pool == "gevent" else ("-m",)),
        f"{__name__}.on_celery",
        queues,
        f"--pool={pool}",
        f"--concurrency={concurrency}",
        f"--prefetch-multiplier={prefetch // concurrency}",
    )


def _celery(job: Job) -> Commands:
    if job == "pipeline":
        queues = ("timeline", "analytics", "push,sender")
        workers = [_celery_worker(names, "solo", 1, 128) for names in queues]
    elif job == "external":
        workers = [_celery_worker("caller", "gevent", 100, 200)] * 2
    else:
        workers = [_celery_worker("counter", "solo", 1, 128)] * 3
    return Commands(_module("on_celery", "relay"), workers)


def _dramatiq_worker(processes: int, threads: int, *queues: str, gevent: bool = False) -> Command:
    return (
        *(_GEVENT if gevent else ("-m",)),
        "dramatiq",
        f"{__name__}.on_dramatiq",
        f"--processes={processes}",
        f"--threads={threads}",
        *(("--queues", *queues) if queues else ()),
    )


def _dramatiq(job: Job) -> Commands:
    environment = {"dramatiq_queue_prefetch": "256"}
    if job == "retry":  # An idle worker looks at its delayed messages only this often.
        environment["dramatiq_worker_timeout"] = "50"
    if job == "pipeline":
        workers = [
            _dramatiq_worker(1, 4, "timeline"),
            _dramatiq_worker(1, 1, "analytics"),  # More would only queue for the row of the hour.
            _dramatiq_worker(1, 4, "push", "sender"),
        ]
    else:
        workers = [_dramatiq_worker(2, 64 if job == "external" else 8)]
    return Commands(_module("on_dramatiq"), workers, environment=environment)


def _faststream_worker(queues: str, **options: int) -> Command:
    return _module("on_faststream", queues, *(f"--{k}={v}" for k, v in options.items()))


def _faststream(job: Job) -> Commands:
    if job == "pipeline":
        workers = [
            _faststream_worker("timeline", prefetch=100, connections=4),
            _faststream_worker("analytics", prefetch=100, connections=1),
            _faststream_worker("push,sender", prefetch=100, connections=4),
        ]
    elif job == "external":
        workers = [_faststream_worker("caller", prefetch=200, connections=8)] * 2
    else:
        workers = [_faststream_worker("counter", prefetch=1000, connections=4)] * 2
    return Commands(_module("on_faststream", "relay"), workers)


def _textbook(job: Job) -> Commands:
    if job == "pipeline":
        workers = [_module("on_pika", queue) for queue in ("timeline", "analytics", "push,sender")]
    elif job == "external":
        workers = [_module("on_pika", "caller", "24")] * 2
    else:
        workers = [_module("on_pika", "counter")] * 4
    return Commands(_module("on_pika", "relay"), workers)


def _faststream_batched(job: Job) -> Commands:
    if job == "pipeline":
        queues = "timeline,analytics,push,sender"
        workers = [_faststream_worker(queues, prefetch=2000, batch=1000, connections=4)] * 2
    elif job == "external":
        workers = [
            _faststream_worker("caller", prefetch=600, batch=100, overlap=4, connections=4)
        ] * 2
    else:
        workers = [_faststream_worker("counter", prefetch=2000, batch=1000, connections=1)] * 2
    return Commands(_module("on_faststream", "relay"), workers)


def _pgqueuer(_: Job) -> Commands:
    workers = [_module("on_pgqueuer", "250")] * 2
    # The queue is as durable as ever. Only its log and statistics are not.
    environment = {"PGQUEUER_DURABILITY": "balanced"}
    return Commands(None, workers, _module("on_pgqueuer", "install"), environment)


def _dbos(_: Job) -> Commands:
    return Commands(None, [_module("on_dbos", "200")] * 2, _module("on_dbos", "install"))


PEERS = [
    Contender("celery", _celery),
    Contender("dramatiq", _dramatiq),
    Contender("faststream", _faststream),
    Contender("textbook", _textbook),
    Contender("faststream_batched", _faststream_batched, load="medium"),
    Contender("pgqueuer", _pgqueuer, "medium", ("end_to_end",), enqueuing.in_pgqueuer),
    Contender("dbos", _dbos, "tiny", ("end_to_end",), enqueuing.in_dbos),
]
