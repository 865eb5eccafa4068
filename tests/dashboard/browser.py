"""Helpers that drive the dashboard in headless Chromium."""

import contextlib
import io
import shutil
import time
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

FLAGS = [
    *("--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--enable-unsafe-swiftshader"),
]
TIMEOUT_MS = 60_000

_MODEL = "Bokeh.documents.map((d) => d.get_model_by_name(name)).find((m) => m)"
_TO_SCREEN = """([name, x, y]) => {
    const view = [...Bokeh.index.all_views()].find((view) => view.model.name == name)
    view.el.scrollIntoView({block: "nearest"})
    const box = view.el.getBoundingClientRect()
    return [box.left + view.frame.x_scale.compute(x), box.top + view.frame.y_scale.compute(y)]
}"""


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)


def get_launch_options(*flags):
    return {"executable_path": find_chromium(), "args": [*FLAGS, *flags]}


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=TIMEOUT_MS)
    return sync_api.expect(locator)


def count_pixels(image, color, tolerance=6):
    """Count the pixels of `image` within `tolerance` of `color`."""
    return int((np.abs(image - list(bytes.fromhex(color[1:]))).max(axis=-1) <= tolerance).sum())


@contextlib.contextmanager
def launch_browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(**get_launch_options())


class Tab:
    """A browser tab that records script errors, and blocks and records external requests."""

    _last_tap_time = 0.0

    def __init__(self, browser, width=1440, height=900, guarded=True):
        self.page = browser.new_page(viewport={"width": width, "height": height})
        self.page.set_default_timeout(TIMEOUT_MS)
        self.errors, self.external_requests = [], []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))
        if guarded:  # routes requests through Python, which would distort a benchmark
            self.page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", self._block_request)

    def _block_request(self, route):
        self.external_requests.append(route.request.url)
        route.abort()

    def open(self, url):
        self.page.goto(url)
        self.wait_until_idle(0)
        self.page.wait_for_function("Bokeh.documents.every((d) => d.is_idle)")
        return self

    @property
    def status(self):
        return self.page.locator(".status[data-done]")

    def wait_until_idle(self, done):
        """Wait until more than `done` tasks have completed, none is pending, and all is painted."""
        self.page.locator(f'.status[data-done]:not(.busy):not([data-done="{done}"])').wait_for()
        self.wait_for_paint()

    def wait_for_paint(self):
        self.page.evaluate(
            "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )

    @contextlib.contextmanager
    def wait_for_action(self):
        """On exit, wait for the task that the block started."""
        done = self.status.get_attribute("data-done")
        yield
        self.wait_until_idle(done)

    def click(self, caption):
        with self.wait_for_action():
            self.page.get_by_role("button", name=caption, exact=True).click()

    def enter_text(self, field, text):
        field.fill(text)
        field.press("Tab")

    def select_option(self, label, option):
        with self.wait_for_action():
            self.page.get_by_label(label).select_option(label=option)

    def press_slider_key(self, name, key):
        with self.wait_for_action():
            self.page.locator(f".{name} .noUi-handle").press(key)

    def to_screen(self, figure, x, y):
        return self.page.evaluate(_TO_SCREEN, [figure, float(x), float(y)])

    def tap(self, figure, x, y):
        position = self.to_screen(figure, x, y)
        # Bokeh takes any two taps within 300 ms for a double tap, however far apart they are.
        self.page.wait_for_timeout(max(310 - 1000 * (time.monotonic() - self._last_tap_time), 0))
        with self.wait_for_action():
            self.page.mouse.click(*position)
            self._last_tap_time = time.monotonic()

    def tap_node(self, node):
        nodes = self.get_data("nodes")
        k = nodes["node"].index(node)
        self.tap("tree", nodes["x"][k], nodes["y"][k])

    def lasso(self, figure, corners):
        positions = [self.to_screen(figure, *corner) for corner in corners]
        with self.wait_for_action():
            self.page.mouse.move(*positions[0])
            self.page.mouse.down()
            for position in positions[1:]:
                self.page.mouse.move(*position, steps=3)
            self.page.mouse.up()

    def evaluate_model(self, name, expression):
        return self.page.evaluate(f"(name) => {{ const m = {_MODEL}; return {expression} }}", name)

    def wait_for(self, name, condition):
        script = f"(name) => {{ const m = {_MODEL}; return {condition} }}"
        self.page.wait_for_function(script, arg=name)

    def get_data(self, name):
        """Return the columns of the ColumnDataSource `name` in the browser."""
        return self.evaluate_model(
            name, "Object.fromEntries(m.columns().map((c) => [c, Array.from(m.get_column(c))]))"
        )

    def count_colors(self, name):
        """Return the distinct colours of an image, and the number of pixels of each."""
        counts = self.evaluate_model(
            name, "[...m.data.image[0].reduce((n, c) => n.set(c, (n.get(c) ?? 0) + 1), new Map)]"
        )
        return {"#" + color.to_bytes(4, "little")[:3].hex(): n for color, n in counts}

    def get_vertex_counts(self, scene):
        """Return the number of vertices of each layer of a 3-D view, after its box."""
        text = self.page.locator(f".{scene} [data-vertices]").get_attribute("data-vertices")
        return [int(count) for count in text.split(",")[1:]]

    def take_screenshot(self, scene):
        """Return a screenshot of a 3-D view as an RGB array."""
        image = Image.open(io.BytesIO(self.page.locator(f".{scene} .frame").screenshot()))
        return np.asarray(image.convert("RGB")).astype(int)
