import signal
import subprocess
import sys
from urllib.parse import urlsplit

import psutil

import lvdask as lv
from lvdask.cli import main
from tests.dashboard.browser import expect

WITHOUT_VTK = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.modules["vtk"] = sys.modules["vtkmodules"] = None
from lvdask.cli import main
sys.exit(main())
"""


def test_saved_particles_open_with_their_clusters_and_steps(tab, drifting_series, tmp_path):
    for k, ds in enumerate(drifting_series[0]):
        ds.to_netcdf(f"step{k}.nc")
    assert main(["particles", "step*.nc", "-o", "r.zarr", "--radius", "3", "-k", "3", "-q"]) == 0
    command = [sys.executable, "-c", WITHOUT_VTK, "explore", "r.zarr", "-q"]
    log_path = tmp_path / "server.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            url = server.stdout.readline().split()[1]
            sockets = psutil.Process(server.pid).net_connections()
            assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"]
            tab.page.goto(url.removesuffix(urlsplit(url).path))
            expect(tab.page.get_by_text("Open the whole address")).to_be_visible()
            assert urlsplit(url).path not in tab.page.content()

            tab.open(url)
            assert tab.get_vertex_counts("particles-3d") == [20_000]
            tab.click("Save")
            assert (lv.load("explored.zarr")["label"] == lv.load("r.zarr")["label"] + 1).all()
            tab.press_slider_key("step", "Home")
            expect(tab.page.get_by_text("Step 0 of 2")).to_be_visible()
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()
            print(log_path.read_text(), file=sys.stderr)  # pytest reports it after a failure
    assert "Traceback" not in log_path.read_text()


def test_a_saved_volume_opens_with_and_without_its_files(open_page, ocean, tmp_path):
    ocean[0].to_netcdf("sea.nc")
    assert main(["volume", "sea.nc", "-o", "r.zarr", "--steps", "2", "-q"]) == 0
    (tmp_path / "sea.nc").rename("moved.nc")
    app = lv.explore("r.zarr")
    app.select(0)
    tab = open_page(app)
    expect(tab.status).to_contain_text("isosurfaces need the volume")
    tab.click("Features")
    assert tab.get_vertex_counts("features-3d")[0] > 100
    tab = open_page(lv.explore("r.zarr", source=["moved.nc"]))
    assert tab.get_vertex_counts("values-3d")[0] > 100
    tab.click("Steps")
    assert tab.get_vertex_counts("side1-3d")[0] > 100


def test_unsupported_result_and_busy_port_are_reported(blobs, tmp_path, capsys):
    lv.save(blobs[0], tmp_path / "plain.zarr")
    assert main(["explore", str(tmp_path / "plain.zarr")]) == 1
    assert "has no view of" in capsys.readouterr().err
    app = lv.explore(*blobs[:2])
    app.save(tmp_path / "r.zarr")
    with app.serve() as server:
        port = str(urlsplit(server.url).port)
        assert main(["explore", str(tmp_path / "r.zarr"), "--port", port]) == 1
    assert f"cannot listen on 127.0.0.1 at port {port}" in capsys.readouterr().err
