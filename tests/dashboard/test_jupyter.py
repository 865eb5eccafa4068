import os
import re
import secrets
import subprocess
import sys

from lvdask.plot.style import get_label_color
from tests.dashboard.browser import count_pixels, expect

CELLS = [
    "import holoviews as hv\nhv.extension('bokeh', inline=True, logo=False)\nprint('loaded')",
    "import lvdask as lv\nds = lv.datasets.halos(5000)\napp = lv.explore(ds, ds['velocity'])\napp",
    "print('leaves', app.tree.leaves, 'node', app.node)\napp.split(3)",
]
# Disable JupyterLab's requests for news and extensions, so that any request is the dashboard's.
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


def test_the_page_works_inside_jupyterlab(require_modules, tab, tmp_path):
    require_modules("jupyterlab")
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "try.ipynb")
    token, home = secrets.token_hex(), tmp_path / "jupyter"
    directory_variables = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "IPYTHONDIR",
    )
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", *OFFLINE]
    with subprocess.Popen(
        [*command, "--ip=127.0.0.1", "--port=0"],
        env=os.environ | dict.fromkeys(directory_variables, str(home)) | {"JUPYTER_TOKEN": token},
        stderr=subprocess.PIPE,
        text=True,
    ) as lab:
        try:
            url_matches = (re.search(r"http://127\.0\.0\.1:([1-9]\d*)/lab", s) for s in lab.stderr)
            port = next(filter(None, url_matches))[1]
            tab.page.set_viewport_size({"width": 1900, "height": 1400})
            tab.page.goto(f"http://127.0.0.1:{port}/lab/tree/try.ipynb?token={token}")
            tab.page.get_by_text("| Idle").wait_for()

            def run_cell(cell):
                tab.page.locator(".jp-Cell .cm-content").nth(cell).press("Control+Enter")

            run_cell(0)
            tab.page.get_by_text("loaded", exact=True).wait_for()
            run_cell(1)
            tab.wait_until_idle(0)
            assert tab.get_vertex_counts("particles-3d") == [5000]
            tab.click("Split into")
            tab.tap_node(2)
            assert set(tab.get_data("highlighted")["color"]) == {get_label_color(2)}
            assert count_pixels(tab.take_screenshot("particles-3d"), get_label_color(2)) > 100
            tab.select_option("Colour by", "velocity_x")
            assert tab.evaluate_model("image", "m.right[0].title.text") == "velocity_x (km/s)"
            tab.click("Separate")
            tab.page.locator(".slick-row").first.wait_for()

            run_cell(2)
            expect(tab.page.get_by_text("leaves [1, 2] node 2")).to_be_attached()
            tab.wait_for("nodes", "m.get_length() == 6")
            assert tab.page.locator('[data-mime-type$="jupyter.stderr"]').all_inner_texts() == []
        finally:
            lab.terminate()
            log = lab.communicate(timeout=60)[1]
    assert "Traceback" not in log
