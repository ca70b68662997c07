import pytest
from support.vendor import Vendor


@pytest.fixture
def vendor():
    """Creates plugins named acme, and closes them afterwards."""
    made = []

    def make(*ops, patterns=(), **table):
        made.append(Vendor(ops, patterns, **table).plugin)
        return made[-1]

    yield make
    for plugin in made:
        plugin.close()
