import functools

import pytest

from tests.engine.models import saved


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.partial(saved, tmp_path_factory.mktemp("families"))
