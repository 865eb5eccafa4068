"""Tables with several steps, ambiguous comments, and degrees in DataFrames."""

import numpy as np
import pandas as pd
import pytest

import lvdask as lv
from lvdask.datamodel.particles import as_steps
from lvdask.io.tables.reader import open_table


def create_tracks(id_name="id", step_name="frame"):
    columns = {id_name: [7, 7, 7, 8, 8, 8], step_name: [10, 2, 3, 2, 10, 3]}
    return pd.DataFrame(columns | {"x": np.arange(6.0), "y": np.arange(6.0) + 0.5})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("names", [("id", "time"), ("particle", "frame"), ("TRACK_ID", "Step")])
def test_recurring_ids_split_table_into_steps(tmp_path, suffix, names):
    getattr(create_tracks(*names), f"to_{suffix}")(path := tmp_path / f"t.{suffix}", index=False)
    series = lv.open_particle_series(path)
    assert [step["x"].values.tolist() for step in series] == [[1, 3], [2, 5], [0, 4]]
    assert [step["id"].values.tolist() for step in series] == [[7, 8]] * 3
    assert [step["time"].item() for step in series] == [2, 3, 10]
    with pytest.raises(lv.InputError, match="holds 3 steps"):
        lv.open_particles(path)


def test_zero_padded_ids_stay_distinct_across_steps(tmp_path):
    tracks = create_tracks().assign(id=["007"] * 3 + ["07"] * 3)
    tracks.to_csv(path := tmp_path / "t.csv", index=False)
    series = lv.open_particle_series(path)
    assert [step["id"].values.tolist() for step in series] == [["007", "07"]] * 3


@pytest.mark.parametrize("change", [{"id": range(6)}, {"frame": range(6)}, {"frame": 1}])
def test_table_without_shared_steps_is_not_split(tmp_path, change):
    create_tracks().assign(**change).to_csv(path := tmp_path / "t.csv", index=False)
    assert lv.open_particles(path)["x"].values.tolist() == list(range(6))


def test_table_of_steps_among_other_files_is_rejected(tmp_path):
    for name in "ab":
        create_tracks().to_csv(tmp_path / f"{name}.csv", index=False)
    with pytest.raises(lv.InputError, match="holds 3 steps"):
        lv.open_particle_series(tmp_path / "*.csv")[0]


@pytest.mark.parametrize("label", ["#12", "#a", "%3", "#NULL!"])
@pytest.mark.parametrize("index", [0, 1])
def test_marked_row_among_numeric_labels_is_reported(tmp_path, label, index):
    rows = ["11,1.5,2.5", "13,5.5,6.5"]
    rows.insert(index, f"{label},3.5,4.5")
    (path := tmp_path / "t.csv").write_text("\n".join(["id,x,y", *rows]))
    with pytest.raises(lv.InputError, match=f"line {index + 2}: '{label}"):
        lv.open_particles(path)


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("mass,x,y\n1.5,1,2\n#2.5,3,4\n3.5,5,6\n", "mass", [1.5, 3.5]),
        ('x,y,note\n1,2,"a\n#b"\n# c\n3,4,d\n', "note", ["a\n#b", "d"]),
        ("x,y,id\n1,2,NAN\n3,4,--\n5,6,9007199254740993\n", "x", [1, 3, 5]),
        ("#   1 NUMBER\n#   2 X_IMAGE Position [pixel]\n1 2.5\n2 3.5\n", "X_IMAGE", [2.5, 3.5]),
    ],
)
def test_table_column_has_expected_values(tmp_path, text, name, expected):
    (path := tmp_path / "t.csv").write_text(text, newline="")
    assert open_table(str(path))[name].values.tolist() == expected


@pytest.mark.parametrize("positions", [None, ["lon", "lat"]])
def test_dataframe_degrees_become_metres(positions):
    table = pd.DataFrame({"lon": [179.9, -179.9], "lat": [0.0, 0.0]})
    particles = lv.as_particles(table, positions=positions)
    np.testing.assert_allclose(particles["x"], [-11119.487, 11119.487], rtol=1e-6)
    np.testing.assert_array_equal(lv.as_particles(particles)["x"], particles["x"])


def test_steps_need_one_origin():
    tables = [pd.DataFrame({"lon": [k, k + 1.0], "lat": [0.0, 0.0]}).to_xarray() for k in (0, 1)]
    with pytest.raises(lv.InputError, match="different origins"):
        as_steps([lv.as_particles(table) for table in tables])
    origin = {"origin_longitude": 1, "origin_latitude": 0}
    first, second = as_steps([lv.as_particles(table.assign_attrs(origin)) for table in tables])
    assert first["x"].values[1] == second["x"].values[0] == 0
