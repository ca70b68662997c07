import pytest
from support import frozen


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """The frozen plugin, built from the frozen header."""
    return frozen.build(tmp_path_factory.mktemp("frozen"))
