import pytest

from tests.support.memory import tmpfs_directory


@pytest.fixture
def dram_file():
    """A path on tmpfs at which nothing lies yet."""
    with tmpfs_directory() as directory:
        yield directory / "dram"
