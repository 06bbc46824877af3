from tests.promises.conftest import app, web  # noqa: F401
