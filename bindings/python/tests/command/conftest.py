import pytest
from programs import Machine


@pytest.fixture
def machine():
    with Machine() as started:
        yield started
