from tests.support.feed_fixtures import api, feeds, other  # noqa: F401
