import asyncio
import csv
import gzip
import json
import subprocess

from tests.support.pipeline import FANLINE


async def test_standard_input_with_json_and_a_file_of_rejections(pipeline):
    content = "from,to\n1,2\n1,2\n3,3\n" + "4,x\n" * 30

    finished = await asyncio.to_thread(
        subprocess.run,
        [*FANLINE, "import", "follows", "-", "--json", "--rejections", "rejected.csv"],
        input=gzip.compress(content.encode()),
        env=pipeline.environment,
        cwd=pipeline.directory,
        capture_output=True,
        check=True,
    )

    summary = json.loads(finished.stdout)
    counts = [summary[n] for n in ("rows", "imported", "duplicates", "self_follows", "rejected")]
    assert counts == [33, 1, 1, 1, 30]
    reason = 'followee_id "x" is not a whole number from 0 up'
    assert summary["rejections"] == [{"line": line, "reason": reason} for line in range(5, 25)]
    with (pipeline.directory / "rejected.csv").open() as log:
        assert list(csv.reader(log))[1:] == [[str(line), reason] for line in range(5, 35)]


async def test_an_unclear_file_imports_nothing_until_options_settle_it(pipeline, saved):
    file = saved("a,b,created_at\n1,2,01/02/2024 12:00\n")
    command = ("import", "follows", file, "--column", "follower=b", "--column", "followee=a")

    refused = await pipeline.cli(*command, code=1)
    assert "--date-order" in refused.err and "Nothing was imported" in refused.err

    done = await pipeline.cli(*command, "--date-order", "mdy", "--timezone", "+02:00")
    assert "1 imported" in done.out and "follower_id from b" in done.out
    stored = "SELECT follower_id FROM fanline.follows WHERE created_at = '2024-01-02 10:00Z'"
    assert await pipeline.rows(stored) == [(2,)]


async def test_rejections_never_overwrite_the_input(pipeline, saved):
    file = saved("1,2\n")
    await pipeline.cli("import", "follows", file, "--rejections", file, code=2)
    assert file.read_text() == "1,2\n"
