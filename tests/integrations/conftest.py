import pytest

from tests.integrations.harness import time_to_spare


@pytest.fixture(autouse=True)
def runs_have_time_to_spare():
    with time_to_spare():
        yield
