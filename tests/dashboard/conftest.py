import contextlib
import importlib.util
import logging
import logging.handlers
import os
import sys

import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from tests.dashboard.browser import Tab, find_chromium, launch_browser


@pytest.fixture(scope="session")
def require_modules():
    """Skip without a program that a test needs; in CI its absence is a failure."""

    def check_installed(*modules):
        missing = [name for name in modules if importlib.util.find_spec(name) is None]
        missing += ["chromium on PATH"] * (find_chromium() is None)
        if missing:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")

    return check_installed


# Not session-scoped: Playwright's event loop would be running under all later tests.
@pytest.fixture(scope="module")
def browser(require_modules):
    require_modules("playwright")
    with launch_browser() as browser:
        yield browser


@pytest.fixture(autouse=True)
def server_errors():
    """Collect log records that are errors or have a traceback; fail if any remain at teardown."""
    handler = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    handler.addFilter(lambda record: bool(record.levelno >= logging.ERROR or record.exc_info))
    # The loggers of Bokeh and Panel may not propagate to the root logger.
    loggers = [logging.getLogger(name) for name in ("", "bokeh", "panel")]
    for logger in loggers:
        logger.addHandler(handler)
    yield handler.buffer
    for logger in loggers:
        logger.removeHandler(handler)
    assert not handler.buffer, "\n".join(map(handler.format, dict.fromkeys(handler.buffer)))


@pytest.fixture
def tab(browser, tmp_path, monkeypatch):
    """A tab that fails the test on a script error, or on a request to another host."""
    monkeypatch.chdir(tmp_path)
    tab = Tab(browser)
    yield tab
    tab.page.close()
    assert tab.errors == []
    assert tab.external_requests == []


@pytest.fixture
def open_page(tab):
    """Serve an explorer, and return the tab that shows it."""
    with contextlib.ExitStack() as servers:
        yield lambda app: tab.open(servers.enter_context(app.serve()).url)


@pytest.fixture(scope="session")
def blobs():
    """Three balls of 3000, 2000 and 1000 particles, each with its own latent vector."""
    rng = np.random.default_rng(0)
    ball = rng.permutation(np.repeat([0, 1, 2], [3000, 2000, 1000]))
    centres = np.array([[20, 20, 20], [70, 30, 50], [50, 80, 80]])
    position = centres[ball] + rng.normal(0, 2, (6000, 3))
    ds = xr.Dataset(
        {"heat": ("particle", 10.0 * ball + rng.random(6000), {"units": "K"})},
        {a: ("particle", position[:, k], {"units": "km"}) for k, a in enumerate("xyz")},
    )
    z = np.array([[0, 0], [10, 0], [12, 3]])[ball] + rng.normal(0, 0.1, (6000, 2))
    return lv.as_particles(ds, box=(0, 100)), z, ball


@pytest.fixture(scope="session")
def drifting_series():
    """Three steps in which all particles move by 2 along x, and a model of them."""
    ds = lv.datasets.halos(20_000)
    series = [
        ds.assign_coords(x=(ds["x"] + 2 * k) % 100).assign_attrs(time=k / 2) for k in range(3)
    ]
    return series, lv.PatchAutoencoder(radius=3.0, max_steps=100).fit(ds)


@pytest.fixture(scope="session")
def ocean():
    """Four months of a warming ocean with land, its model, and the months' association."""
    temperature = lv.datasets.ocean(resolution=6, months=4)["temperature"].drop_vars("water_mass")
    temperature = temperature.copy(
        data=temperature.values + np.float32([0, 0.2, 0.4, 4])[:, None, None, None]
    )
    return temperature, lv.Voxel2Vec().fit(temperature), lv.association(temperature)
