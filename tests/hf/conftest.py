import pytest

from ep_moe.integrations.transformers import register


@pytest.fixture(autouse=True)
def _registered():
    register()
