from tests.consumers.runtime.conftest import shop  # noqa: F401
