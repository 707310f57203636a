from tests.replay.conftest import storage  # noqa: F401 - a fixture
