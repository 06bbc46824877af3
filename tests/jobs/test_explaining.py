from tests.support.feeds import api_client
from tests.support.waiting import eventually

TICK = "2020-01-01T00:00:00Z"
APP = """
    import os
    from fanline import Consumer, Retry

    reports = Consumer("reports")

    @reports.cron("0 0 29 2 *", retry=Retry.never())
    async def extract(run, db):
        assert os.path.exists("mended")
        run.checkpoint = {"rows": 7, "token": "abc123"}

    @reports.cron("0 0 29 2 *", after=[extract])
    async def load(run, db):
        pass

    @reports.cron("0 0 29 2 *", after=[load])
    async def mail(run, db):
        pass
"""


async def test_a_run_says_what_it_waits_for_and_a_run_by_hand_what_it_leaves_undone(pipeline):
    pipeline.write_app(APP)
    for name in ("extract", "load", "mail"):
        await pipeline.cli("jobs", "run", name, "--tick", TICK)
    async with api_client(pipeline.settings) as api:

        async def of_tick(name, field):
            return (await api.get(f"/retry/jobs/{name}/runs")).json()["runs"][-1][field]

        assert "`fanline relay`" in await of_tick("extract", "why")
        assert await of_tick("load", "why") == "It waits for extract."
        await pipeline.relay_once()
        assert "`fanline consume reports`" in (await pipeline.cli("jobs", "list", "extract")).err
        await pipeline.run("reports")
        await eventually(lambda: of_tick("mail", "status"), "held")

        listed = {
            job["name"]: job["advice"] for job in (await api.get("/retry/jobs")).json()["jobs"]
        }
        assert {name: (a["kind"], a["job"], a["tick"]) for name, a in listed.items()} == {
            "extract": ("failed", "extract", TICK),
            "load": ("held", "extract", TICK),
            "mail": ("held", "extract", TICK),
        }
        assert (await api.post("/retry/jobs/mail/runs")).json()["advice"] == listed["mail"]
        (pipeline.directory / "mended").touch()
        for name, words in (("load", "ahead without extract"), ("extract", "and load held")):
            said = (await pipeline.cli("jobs", "run", name, "--wait")).err
            assert words in said and f"`fanline jobs run extract --tick {TICK}`" in said
        assert await of_tick("load", "status") == "held"

        replayed = await pipeline.cli("jobs", "run", "extract", "--tick", TICK, "--wait")
        assert '"rows":7' in replayed.out and "abc123" not in replayed.out
        await eventually(lambda: of_tick("mail", "status"), "succeeded")
        assert (await of_tick("extract", "result"))["rows"] == 7
        assert not any(job["advice"] for job in (await api.get("/retry/jobs")).json()["jobs"])
