import pytest

from tests.models.ranks import Ranks


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    with Ranks(tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks
