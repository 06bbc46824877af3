from tests.worker.conftest import shop  # noqa: F401
