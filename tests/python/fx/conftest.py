import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _shorter_collections():
    """Exports make many cycles, and each full collection would walk all of torch's objects again."""
    gc.freeze()
    yield
    gc.unfreeze()
