import psycopg
import pytest

from benchmarks.dead_letters import Bench, bad_deploy


@pytest.mark.slow
def test_a_bad_deploy_is_grouped_halts_a_replay_and_is_recovered_exactly_once(pipeline):
    with psycopg.connect(pipeline.settings.database_url, autocommit=True) as db:
        bench = Bench(db, pipeline.environment, pipeline.directory)
        bench.prepare()

        bad_deploy(bench, 200)

        assert db.execute("SELECT count(*) FROM sales").fetchone() == (200,)
