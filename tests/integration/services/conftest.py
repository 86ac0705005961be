import pytest

from tools.testing.processes import Platform


@pytest.fixture
def platform(tmp_path):
    with Platform(tmp_path) as running_platform:
        yield running_platform
