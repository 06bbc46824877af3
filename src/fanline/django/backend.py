"""A backend for Django's tasks. A task is an event, and its result a row that commits with it."""

import inspect
import json
import os
import re
import socket
import traceback
from datetime import datetime, timedelta
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, InterfaceError, transaction
from django.utils import timezone
from django.utils.module_loading import import_string

from fanline import Consumer, Event, Permanent, Retry, emit
from fanline.diagnosis import Kind, diagnose
from fanline.django import project
from fanline.errors import NotNow
from fanline.event import InvalidData, is_name
from fanline.logs import log, stand_in_for
from fanline.retry import rules_from
from fanline.store import task_results
from fanline.text import clip

# Before Django 6.0 the package django-tasks has the same interface.
_PACKAGE = "django.tasks" if find_spec("django.tasks") else "django_tasks"
try:
    task_backends = import_module(_PACKAGE).task_backends
except ModuleNotFoundError as error:
    raise ImproperlyConfigured(
        "fanline's TaskBackend needs Django 6.0 or later, or else `pip install django-tasks`."
    ) from error
base, exceptions, signals = (
    import_module(f"{_PACKAGE}.{name}") for name in ("base", "exceptions", "signals")
)
_BaseTaskBackend: Any = import_module(f"{_PACKAGE}.backends.base").BaseTaskBackend
normalize_json = base.normalize_json

EVENT_TYPE = "django.task"
_OPTIONS = ("RETRY", "TIMEOUT", "CONCURRENCY", "MIDDLEWARE", "SENSITIVE")


class TaskBackend(_BaseTaskBackend):  # type: ignore[misc]
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        if not self.queues:
            raise ImproperlyConfigured(
                f"Each queue of TASKS[{alias!r}] has its own workers, so list them in QUEUES."
            )
        # As in Django's own backends, a task that raises has failed.
        self._retry = self.options.get("RETRY") or Retry.never()

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        """It joins the open transaction, if there is one."""
        self.validate_task(task)
        request = {
            "task": task.module_path,
            "args": normalize_json(args),
            "kwargs": normalize_json(kwargs),
            "queue": task.queue_name,
            "priority": task.priority,
            "run_after": task.run_after and task.run_after.isoformat(),
        }
        wait = task.run_after - timezone.now() if task.run_after else timedelta()
        with transaction.atomic(project.database_alias(), savepoint=False):
            event_id = emit(
                project.database(),
                EVENT_TYPE,
                request,
                target=self._consumer_name(task.queue_name),
                vip=task.priority > 0,
                delay=max(wait, timedelta()),
            )
            result = self._run(task_results.ADD, event_id, task, request=json.dumps(request))
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        if not is_name(result_id, 128) or not (result := self._run(task_results.READ, result_id)):
            raise exceptions.TaskResultDoesNotExist(result_id)
        return result

    def check(self, **_: object) -> list[checks.CheckMessage]:
        from django.apps import apps

        faults = [f"OPTIONS has no {name}." for name in self.options if name not in _OPTIONS]
        if not apps.is_installed("fanline.django"):
            faults.append('Add "fanline.django" to INSTALLED_APPS.')
        return [
            checks.Error(f"TASKS[{self.alias!r}]: {fault}", id="fanline.E001") for fault in faults
        ]

    def fanline_consumers(self) -> dict[str, Consumer]:
        consumers, given = {}, self.options.get
        for name in map(self._consumer_name, sorted(self.queues)):
            consumers[name] = consumer = Consumer(name, sensitive=given("SENSITIVE", ()))
            options = {"timeout": given("TIMEOUT", "10m"), "concurrency": given("CONCURRENCY")}
            consumer.external(EVENT_TYPE, retry=self._retry, **options)(self.run_task)
            for path in given("MIDDLEWARE", ()):
                consumer.middleware(import_string(path))
        return consumers

    def run_task(self, event: Event) -> None:
        worker = json.dumps([f"{socket.gethostname()}:{os.getpid()}"])
        started = {"request": json.dumps(event.data), "enqueued_at": event.occurred_at}
        try:
            task = self._task(event.data)
            arguments = [None] * task.takes_context + event.data["args"]
            inspect.signature(task.func).bind(*arguments, **event.data["kwargs"])
        except SyntaxError as error:  # As in the middle of an edit, under `up --reload`.
            raise NotNow(f"This worker cannot load the task: {error}") from error
        except (ImportError, LookupError, TypeError, ValueError) as error:
            # A worker of another release may be able to.
            raise InvalidData(f"This worker cannot call the task: {error}") from error
        if not (
            result := self._run(task_results.START, event.event_id, task, worker=worker, **started)
        ):
            return  # It has succeeded, and its worker died before the inbox knew.
        try:
            signals.task_started.send(type(self), task_result=result)
            context = [base.TaskContext(task_result=result)] if task.takes_context else []
            returned = task.call(*context, *result.args, **result.kwargs)
            try:
                value = json.dumps(normalize_json(returned), allow_nan=False)
            except (TypeError, ValueError) as error:
                raise Permanent(f"The task has run, but its result is no JSON: {error}") from error
        except BaseException as error:
            self._note_failure(event, task, error)
            raise
        ended = {"status": "SUCCESSFUL", "value": value, "errors": "[]"}
        result = self._run(task_results.END, event.event_id, task, **ended)
        signals.task_finished.send_robust(type(self), task_result=result)

    def _note_failure(self, event: Event, task: Any, error: BaseException) -> None:
        diagnosis, rules = diagnose(error), rules_from(self._retry)
        rule = next((rules[kind] for kind in diagnosis.classes if kind in rules), None)
        is_last = rule is not None and not rule.choices_ms(event.attempt)
        # After any other error only the worker knows, and a dead letter then shows it.
        failed = diagnosis.kind is Kind.HOPELESS or (diagnosis.kind is Kind.ORDINARY and is_last)
        hide = log.masks.hiding([(json.dumps(event.data).encode(), event.headers)])
        masked = hide(whole := "".join(traceback.format_exception(error)))
        text = clip(masked, 20_000, keep_end=True)
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        errors = json.dumps([{"exception_class_path": path, "traceback": text}])
        ended = {"status": "FAILED" if failed else "READY", "value": None, "errors": errors}
        try:
            result = self._run(task_results.END, event.event_id, task, **ended)
        except (DatabaseError, InterfaceError):  # The task's own error decides what becomes of it.
            return
        if not failed:
            return
        try:  # Receivers, Django's logger among them, read the error that is being handled.
            if masked == whole:
                raise error
            raise stand_in_for(error, hide(str(error))) from None
        except BaseException:
            signals.task_finished.send_robust(type(self), task_result=result)

    def _consumer_name(self, queue: str) -> str:
        parts = ["tasks", *(each for each in (self.alias, queue) if each != "default")]
        return re.sub(r"[^\w-]", "_", "-".join(parts), flags=re.ASCII)

    def _task(self, request: dict[str, Any]) -> Any:
        """Only what is declared as a task is ever called."""
        if not isinstance(task := import_string(request["task"]), base.Task):
            raise TypeError(f"{request['task']} is no task.")
        run_after = request["run_after"] and datetime.fromisoformat(request["run_after"])
        options = {"priority": request["priority"], "queue_name": request["queue"]}
        return task.using(backend=self.alias, run_after=run_after, **options)

    def _run(self, statement: str, result_id: str, task: Any = None, **values: object) -> Any:
        """Runs a statement of `task_results`, and returns the result that it gives, if any."""
        with project.database().cursor() as cursor:
            cursor.execute(statement, values | {"id": result_id})
            if (row := cursor.fetchone()) is None:
                return None
        request, status, *times, value, errors, workers, death = row
        request, errors = json.loads(request), json.loads(errors)
        if status == "FAILED" and not errors:
            errors = [{"exception_class_path": "builtins.RuntimeError", "traceback": death}]
        enqueued_at, started_at, last_attempted_at, finished_at = times
        result = base.TaskResult(
            task=task or self._task(request),
            id=result_id,
            status=base.TaskResultStatus(status),
            enqueued_at=enqueued_at,
            started_at=started_at,
            last_attempted_at=last_attempted_at,
            finished_at=finished_at if status in ("FAILED", "SUCCESSFUL") else None,
            args=request["args"],
            kwargs=request["kwargs"],
            backend=self.alias,
            errors=[base.TaskError(**each) for each in errors],
            worker_ids=json.loads(workers),
        )
        object.__setattr__(result, "_return_value", value and json.loads(value))
        return result
