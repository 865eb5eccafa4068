"""Dashboard latency in Chromium: from a call or a click to the painted page."""

import contextlib
import functools
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lvdask as lv
from benchmarks.harness import SkipBenchmark, report_result, time_call
from tests.dashboard.browser import Tab, find_chromium, launch_browser

PARTICLE_COUNT = 2_000_000

# Like a process that has just computed a result, this has not yet imported the dashboard.
EXPLORE_SCRIPT = """
import sys, lvdask as lv
lv.load(sys.argv[1]), lv.load(sys.argv[1] + "/kmeans")
print("ready", flush=True)
input()
print("open", lv.explore(sys.argv[1]).serve().url, flush=True)
input()
"""


@functools.cache
def create_particle_result():
    """Return a directory that contains the result of ``lvdask particles`` on 2M particles."""
    directory = tempfile.TemporaryDirectory()
    lv.datasets.halos(PARTICLE_COUNT).to_netcdf(f"{directory.name}/web.nc")
    command = [sys.executable, "-m", "lvdask", "particles", "web.nc", "-o", "web.zarr", "-q"]
    subprocess.run(command, cwd=directory.name, check=True, stdout=subprocess.DEVNULL)
    return directory


@contextlib.contextmanager
def launch_chromium():
    if find_chromium() is None or importlib.util.find_spec("playwright") is None:
        raise SkipBenchmark("needs chromium on PATH, and playwright")
    with launch_browser() as browser:
        yield browser


@contextlib.contextmanager
def start_python(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def time_rendering(tab, child, start):
    """Return the seconds until the 3-D view, the density image and the clusters are painted."""
    tab.page.goto(child.stdout.readline().split()[1], wait_until="commit")
    tab.page.locator('.particles-3d [data-vertices*=","]').wait_for(state="attached")
    tab.wait_for_paint()
    times = [time.perf_counter() - start]
    tab.wait_for("pixels", "m.get_length() > 0")
    tab.wait_for_paint()
    times.append(time.perf_counter() - start)
    tab.wait_until_idle(0)
    return [*times, time.perf_counter() - start]


def bench_first_render(repeats=3):
    with launch_chromium() as browser:
        result = str(Path(create_particle_result().name, "web.zarr"))
        timings = {"lv.explore": [], "lvdask explore, from a cold start": []}
        for _ in range(repeats):
            tab = Tab(browser, guarded=False)
            with start_python("-c", EXPLORE_SCRIPT, result) as child:
                child.stdout.readline()
                print(file=child.stdin, flush=True)
                timings["lv.explore"].append(time_rendering(tab, child, time.perf_counter()))
            tab.page.close()
            tab, start = Tab(browser, guarded=False), time.perf_counter()
            with start_python("-m", "lvdask", "explore", result, "-q") as child:
                timings["lvdask explore, from a cold start"].append(
                    time_rendering(tab, child, start)
                )
            tab.page.close()
    for name, runs in timings.items():
        first, image, clusters = map(statistics.median, zip(*runs, strict=True))
        cells = {
            "3-D view": f"{first:.2f} s",
            "Image of all": f"{image:.2f} s",
            "Saved clusters": f"{clusters:.2f} s",
        }
        report_result(name, cells, first, at_most=5)


def bench_interaction(repeats=5):
    with launch_chromium() as browser:
        result = str(Path(create_particle_result().name, "web.zarr"))
        with start_python("-m", "lvdask", "explore", result, "-q") as child:
            tab = Tab(browser, guarded=False).open(child.stdout.readline().split()[1])
            steps = {}

            def time_step(name, run, *args):
                steps.setdefault(name, []).append(time_call(lambda: run(*args)))

            for _ in range(repeats):
                time_step("select a node", tab.tap_node, 1)
                time_step("split it in 2", tab.click, "Split into")
                time_step("revoke", tab.click, "Revoke")
                time_step("select the root", tab.tap_node, 0)
                time_step("lasso", tab.lasso, "projection", [(-0.5, -0.2), (0.5, -0.2), (0, 0.3)])
                time_step("select a node", tab.tap_node, 2)
                time_step("colour by an attribute", tab.select_option, "Colour by", "|velocity|")
                time_step("select the root, coloured by an attribute", tab.tap_node, 0)
                tab.select_option("Colour by", "cluster (tree)")
    for name, times in steps.items():
        target = 0.5 if name.startswith(("select", "lasso")) else 1.5 if "split" in name else None
        median = statistics.median(times)
        report_result(
            name,
            {"Median": f"{median:.2f} s", "Slowest": f"{max(times):.2f} s"},
            median,
            at_most=target,
        )


def bench_volume():
    volume = lv.datasets.materials(256, noise=0.1)
    app = lv.explore(volume, lv.Voxel2Vec().fit(volume))
    with launch_chromium() as browser, app.serve() as server:
        tab = Tab(browser, guarded=False)
        report_result("256³: open the page", f"{time_call(lambda: tab.open(server.url)):.2f} s")
        taps = [time_call(lambda k=k: tab.tap("similarity-map", k, k)) for k in (80, 90, 170)]
        report_result("256³: tap a value", f"{statistics.median(taps):.2f} s")
        slides = [
            time_call(lambda: tab.press_slider_key("values-0", "ArrowRight")) for _ in range(3)
        ]
        report_result("256³: move a slice", f"{statistics.median(slides):.2f} s")
        report_result(
            "256³: open the features", f"{time_call(lambda: tab.click('Features')):.2f} s"
        )
