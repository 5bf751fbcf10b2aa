import pytest
from support.faulty import sound


@pytest.fixture
def checkpoint():
    return sound()


@pytest.fixture
def optimizer(checkpoint):
    return checkpoint.optimizers[0]
