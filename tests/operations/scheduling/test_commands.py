APP = """
    from fanline import Consumer

    reports = Consumer("reports")

    @reports.cron("* * * * * *")
    async def extract(run, db):
        await db.execute("INSERT INTO effects VALUES (%s, %s)", [run.job, run.tick])

    @reports.cron("* * * * * *", after=[extract])
    async def mail(run):
        await run.save("sent")
"""


async def test_two_schedulers_run_each_tick_once(pipeline):
    await pipeline.rows("CREATE TABLE effects (job text, tick timestamptz)")
    pipeline.write_app(APP)
    await pipeline.run("reports")
    schedulers = [pipeline.start("scheduler"), pipeline.start("scheduler")]
    await pipeline.until(
        "SELECT count(*) > 2 FROM fanline.job_runs WHERE job = 'mail' AND status = 'succeeded'",
        True,
        timeout=30,
    )
    assert [await each.terminate() for each in schedulers] == [0, 0]
    assert await pipeline.value("SELECT count(*) = count(DISTINCT tick) FROM effects")
