import pytest

import lvdask as lv

KINDS = ["ring", "star", "dumbbell", "coil"]


@pytest.fixture(scope="session")
def solids():
    return lv.datasets.solids(5, KINDS, size=24)


@pytest.fixture(scope="session")
def model(solids):
    return lv.ShapeAutoencoder(depth=4, width=16, max_steps=200).fit(solids)


@pytest.fixture(scope="session")
def codes(model, solids):
    return model.transform(solids)
