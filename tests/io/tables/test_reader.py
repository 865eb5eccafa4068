"""Headers, comment marks and 64-bit integers in tables, and the names of positions."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lvdask as lv
from lvdask.cli import main
from lvdask.io.tables import delimited
from lvdask.io.tables.reader import open_table, require_columns

ROWS = "7,1.5,2\n9,2.5,4\n"
INT64_SENTINEL, UINT64_SENTINEL = -(2**63), 2**64 - 1


@pytest.fixture
def write_table(tmp_path):
    def write(text, name="table.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return write


def get_columns(table):
    return {name: variable.values.tolist() for name, variable in table.variables.items()}


@pytest.mark.parametrize(
    "text",
    [
        "Field trip,,\ntag,girth,age\n" + ROWS,
        "Site,North,Slope\n,,\ntag,girth,age\n" + ROWS,
        "Site,North,Slope\ntag,girth,age\n" + ROWS,
        "Operator,Kim,\nRun,12,\ntag,girth,age\n-,cm,yr\n" + ROWS,
        "# Field trip\n# tag,girth,age\n# checked\n" + ROWS,
        "tag,girth,age\nscore,score,rings\n" + ROWS,
        "# columns: tag,girth,age\n" + ROWS,
        "My field trip\ntag girth age\n" + ROWS.replace(",", " "),
        "% tag girth age\n% [-] [cm] [yr]\n" + ROWS.replace(",", " "),
        'tag,"girth\n(cm)",age\n' + ROWS,
    ],
)
def test_header_is_found_without_known_column_names(write_table, text):
    table = open_table(write_table(text))
    assert get_columns(table) == {"tag": [7, 9], "girth": [1.5, 2.5], "age": [2, 4]}


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
@pytest.mark.parametrize(
    "names",
    [["#1", "b", "c"], ["a", "%2", "!c"], ["#ff0000", "#00ff00", "#0000ff"], ["//a", "b", "c"]],
)
def test_rows_may_begin_with_comment_marks(write_table, names, delimiter):
    rows = [f"{name},{index},{index + 0.5}" for index, name in enumerate(names)]
    lines = ["name,x,y", rows[0], "# skipped", "#skipped", *rows[1:]]
    particles = lv.open_particles(write_table("\n".join(lines).replace(",", delimiter)))
    assert get_columns(particles) == {"name": names, "x": [0, 1, 2], "y": [0.5, 1.5, 2.5]}


@pytest.mark.parametrize("text", ["x,y\n1,2\n#3,4\n5,6\n", "n,x,y\na,1,2\n# b,3,4\nc,5,6\n"])
def test_commented_out_rows_are_skipped(write_table, text):
    assert lv.open_particles(write_table(text))["x"].values.tolist() == [1, 5]


@pytest.mark.parametrize("labels", [["a", "b"], [1, 2]])
def test_columns_may_be_named_by_numbers(write_table, labels):
    table = open_table(write_table("sample,400,500\n{},1.5,2\n{},3.5,4\n".format(*labels)))
    assert get_columns(table) == {"sample": labels, "400": [1.5, 3.5], "500": [2, 4]}


def test_comment_mark_may_name_first_column(write_table):
    particles = lv.open_particles(write_table("#,x,y\n1,2,3\n4,5,6\n"))
    assert get_columns(particles) == {"#": [1, 4], "x": [2, 5], "y": [3, 6]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y\nNA,NA\n1,2\n", [np.nan, 1]),
        ("name,x,y\noak,,\nash,1,2\n", [np.nan, 1]),
        ("nan nan\n1 2\n", [np.nan, 1]),
        ("0 1\n0.5 0.75\n", [0, 0.5]),
        ("0,1,2\n0.5,1,2\n1,1.5,2\n", [0, 0.5, 1]),
        ('name,x,y\n"two\nlines",3,4\nash,1,2\n', [3, 1]),
        ('n,x,y\n"# 1",3,4\nb,1,2\n', [3, 1]),
        ('"x" "y"\n"1" 3 4\n"2" 1 2\n', [3, 1]),
        ("# written by hand\n3 4 5\n1 2 3\n", [3, 1]),
    ],
)
def test_first_row_is_not_skipped(write_table, text, expected):
    particles = lv.open_particles(write_table(text))
    np.testing.assert_array_equal(particles["x"], expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2,3\n4,5,6,7\n", "line 1: '0,1,2,3' may be a row"),
        ("# id mass radius\n1 2 3\n", "found no coordinates x and y among id, mass, radius"),
        ("name,x,y\noak,n.d.,n.d.\nash,3,4\n", "line 2: 'n.d.' is not a number"),
        ("name,x,y\na,1,2\n#b,1,oops\nc,2,3\n", "line 3: 'oops' is not a number"),
        ('x,y,name\n1,2,"a\n3,4,b\n5,6,c\n', "line 2: 'a' begins with a quote"),
        ("x,y,Z\n1,2,3\n", "'Z' differs in case"),
    ],
)
def test_ambiguous_table_is_rejected(write_table, text, message):
    with pytest.raises(lv.InputError, match=message):
        lv.open_particles(write_table(text))


@pytest.mark.parametrize("block_bytes", [1, 2**20])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([5, 2**63 + 1, 2**64 - 2], [5, 2**63 + 1, 2**64 - 2]),
        ([f" +{2**62 + 1}", " +2", " +3"], [2**62 + 1, 2, 3]),
        ([1, "", -(2**53) - 1], [1, INT64_SENTINEL, -(2**53) - 1]),
        ([2**63 + 1, "NA", 3], [2**63 + 1, UINT64_SENTINEL, 3]),
        ([10**20 + k for k in range(3)], [str(10**20 + k) for k in range(3)]),
        (["1e33", "2.5e33", "3e33"], [1e33, 2.5e33, 3e33]),
        ([f"{2**53 + 1}.0", "2.0", f"{2**53}.00"], [2**53 + 1, 2, 2**53]),
        (["1.0", "", f"{2**63 + 1}.0"], [1, UINT64_SENTINEL, 2**63 + 1]),
    ],
)
def test_integers_keep_all_digits(write_table, monkeypatch, block_bytes, cells, expected):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    path = write_table("x,y,host_id\n" + "".join(f"1,2,{cell}\n" for cell in cells))
    column = lv.open_particles(path)["host_id"]
    assert column.values.tolist() == expected
    sentinels = {INT64_SENTINEL, UINT64_SENTINEL} & set(expected)
    assert column.attrs.get("missing_value") == next(iter(sentinels), None)


@pytest.mark.parametrize("block_bytes", [1, 2**20])
@pytest.mark.parametrize("name", ["id", "host_id", "track"])
@pytest.mark.parametrize(
    ("cells", "expected", "dtype"),
    [
        (["007", "07", "7"], ["007", "07", "7"], "U3"),
        ([" 7", "NA", " 07"], ["7", "", "07"], "U2"),
        (["007", "010", "1234"], [7, 10, 1234], "i8"),
        (["0", "7", "-10"], [0, 7, -10], "i8"),
        (["1.0", "2.0", "3.0"], [1, 2, 3], "f8"),
    ],
)
def test_distinct_identifiers_stay_distinct(
    write_table, monkeypatch, block_bytes, name, cells, expected, dtype
):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    path = write_table(f"x,y,{name}\n" + "".join(f"1,2,{cell}\n" for cell in cells))
    column = lv.open_particles(path)[name]
    assert (column.values.tolist(), column.dtype) == (expected, dtype)


@pytest.mark.parametrize("block_bytes", [1, 2**20])
def test_large_identifiers_among_fractions_are_rejected(write_table, monkeypatch, block_bytes):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    with pytest.raises(lv.InputError, match=r"'id'.* float64 would round"):
        lv.open_particles(write_table(f"x,y,id\n1,2,{2**53 + 1}.0\n3,4,0.5\n"))


@pytest.mark.parametrize("source", ["pandas", "dask", "xarray", "parquet", "no statistics"])
def test_nullable_integers_keep_all_digits(tmp_path, source):
    frame = pd.DataFrame({"x": [0.0, 1, 2], "y": [0.0, 1, 2]}).assign(
        host=pd.array([2**53 + 1, 4, None], "Int64"), count=pd.array([1, 2, None], "Int64")
    )
    if source in ("parquet", "no statistics"):
        for index, part in enumerate([frame[:1], frame[1:]]):
            path = tmp_path / f"{index}.parquet"
            pq.write_table(pa.table(part), path, write_statistics=source == "parquet")
        particles = lv.open_particles(tmp_path)
    else:
        containers = {
            "pandas": frame,
            "dask": dd.from_pandas(frame, 3),
            "xarray": frame.to_xarray(),
        }
        particles = lv.as_particles(containers[source])
    assert particles["host"].values.tolist() == [2**53 + 1, 4, INT64_SENTINEL]
    np.testing.assert_array_equal(particles["count"], [1, 2, np.nan])


def test_sentinel_is_preserved_by_save(write_table, tmp_path):
    particles = lv.open_particles(write_table(f"x,y,host_id\n0,0,{2**53 + 1}\n1,1,\n"))
    lv.save(particles, path := tmp_path / "saved.zarr")
    for reopened in (lv.load(path), lv.open_particles(path)):
        assert reopened["host_id"].values.tolist() == [2**53 + 1, INT64_SENTINEL]


def test_sentinel_is_not_measured(write_table):
    path = write_table(f"x,y,ticks\n0,0,{2**54}\n1,1,\n")
    np.testing.assert_array_equal(open_table(path)["ticks"], [2**54, np.nan])
    table = lv.measure(lv.open_particles(path), [0, 0], attributes=["ticks"])
    assert table["ticks_min"].item() == 2**54


def test_parquet_partition_directories_become_columns(tmp_path):
    frame = pd.DataFrame({"x": [0.0, 1], "y": [2.0, 3], "type": [2, 10], "site": ["a b", "c"]})
    frame.to_parquet(tmp_path, partition_cols=["type", "site"])
    assert get_columns(lv.open_particles(tmp_path)) == frame.to_dict("list")


@pytest.mark.parametrize("date", ["2020/01/31", "31.01.2020", "31 Jan 2020", "2020/01/31 00:00"])
def test_unambiguous_dates_are_parsed(write_table, date):
    table = open_table(write_table(f"day;heat\n{date};1,5\n"), None, require_columns(["day"]), "t")
    assert table["day"].values[0] == np.datetime64("2020-01-31")


def test_insitu_command_reads_parquet_and_text_alike(write_table, tmp_path, capsys):
    frame = pd.DataFrame({"Time": np.arange(40.0), "heat": -((np.arange(40.0) - 12) ** 2)})
    frame.to_parquet(tmp_path / "table.parquet")
    text_path = write_table("Heat over time,\n" + frame.to_csv(index=False))
    for path in (text_path, str(tmp_path / "table.parquet")):
        assert main(["insitu", "-q", path]) == 0
        assert capsys.readouterr().out == "heat  maximum at 12\n"


@pytest.mark.parametrize(
    ("names", "position_indices"),
    [
        (["Points:0", "Points:1", "Points:2"], [0, 1, 2]),
        (["Position X", "Position Y", "heat"], [0, 1]),
        (["X", "y", "z"], [0, 1, 2]),
        (["Z", "x", "y", "z"], [1, 2, 3]),
        (["z", "X", "Y", "Z"], [1, 2, 3]),
        (["x'", "y'", "x", "y"], [2, 3]),
        (["x (mm)", "y (px)", "x (px)", "y (mm)"], [0, 3]),
        (["pos[x]", "pos[y]", "pos[z]"], [0, 1, 2]),
        (["VXc", "Xc", "Yc", "Zc"], [1, 2, 3]),
    ],
)
def test_files_and_frames_have_same_positions(write_table, names, position_indices):
    frame = pd.DataFrame([np.arange(len(names)) + 0.5], columns=names)
    for particles in (
        lv.as_particles(frame),
        lv.open_particles(write_table(frame.to_csv(index=False))),
    ):
        positions = [particles[axis].values[0] for axis in "xyz" if axis in particles.coords]
        assert positions == [index + 0.5 for index in position_indices]


def test_two_chosen_axes_stay_two_beside_atomic_number(tmp_path):
    frame = pd.DataFrame({"x": [0.0, 1], "y": [0.0, 1], "Z": [8, 1]})
    particles = lv.as_particles(frame, positions=["x", "y"])
    lv.save(particles, tmp_path / "flat.zarr")
    for reopened in (lv.as_particles(particles), lv.open_particles(tmp_path / "flat.zarr")):
        assert set(reopened.coords) == {"x", "y"}
