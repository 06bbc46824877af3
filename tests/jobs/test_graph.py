import pytest

from fanline import Consumer
from fanline.errors import UsageError
from fanline.jobs.graph import job_graph


def consumer(name, **jobs):
    made = Consumer(name)
    for job, options in jobs.items():

        async def nothing(run): ...

        made.cron(options.pop("cron", "0 2 * * *"), name=job, **options)(nothing)
    return made


def test_parents_are_found_across_consumers_by_function_or_name():
    first = consumer("first", extract={"cron": "0 * * * *"}, clean={})
    second = consumer("second", load={"after": [first.jobs["extract"].function, "clean"]})
    graph = job_graph([second, first])
    assert list(graph)[-1] == "load"
    assert graph["load"].parents == ("clean", "extract")


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        ({"a": {"after": "b"}, "b": {"after": "a"}}, "cycle: a -> b -> a"),
        ({"a": {"after": "a"}}, "cycle: a -> a"),
        ({"a": {"after": "b"}}, "'b', which is no job"),
        ({"a": {"after": print}}, "'print', which is no job"),
        ({"a": {"after": "b"}, "b": {"cron": "0 1 * * *"}}, "its parent b is not"),
        ({"a": {"after": "b"}, "b": {"cron": "0 2 * * 1-6"}}, "its parent b is not"),
        # They agree in winter only.
        ({"a": {"after": "b"}, "b": {"tz": "Europe/London"}}, "its parent b is not"),
        ({"a": {"after": "b", "cron": "* * * * *"}, "b": {"cron": "* * * 1-11 *"}}, "b is not"),
        ({"taken": {}, "a": {"after": "taken"}}, "Put 'other:taken' or 'reports:taken' in"),
    ],
)
def test_what_could_never_run_is_refused(jobs, message):
    with pytest.raises(UsageError, match=message):
        job_graph([consumer("other", taken={}), consumer("reports", **jobs)])
