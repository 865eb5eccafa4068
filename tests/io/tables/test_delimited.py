import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lvdask as lv
from lvdask.io.tables import delimited
from lvdask.io.tables.reader import open_table, require_columns

CLEAN = "x,y,z,heat\n0.5,1,-2.25,1200.5\n1.5,2,0.003,7\n2.5,3,4,8\n"
EXPECTED = {"x": [0.5, 1.5, 2.5], "y": [1, 2, 3], "z": [-2.25, 0.003, 4], "heat": [1200.5, 7, 8]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
ROWS = CLEAN.partition("\n")[2]

DIALECTS = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "grouped digits": GERMAN.replace("1200", "1.200"),
    "grouped and quoted": CLEAN.replace("1200.5", '"1,200.5"'),
    "quoted decimal commas": "\n".join(
        ",".join(f'"{cell}"' for cell in line.split(";")) for line in GERMAN.split()
    ),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "aligned": "  " + CLEAN.replace(",", " \t  ").replace("\n", " \n  "),
    "blanks and decimal commas": GERMAN.replace(";", " "),
    "blank after comma": CLEAN.replace(",", ", "),
    "bars": CLEAN.replace(",", " | "),
    "capitals": CLEAN.replace("x,y,z", "X,Y,Z"),
    "paraview": CLEAN.replace("x,y,z", '"Points:0","Points:1","Points:2"'),
    "words": CLEAN.replace("x,y,z", "Position X,Position Y,Position Z"),
    "suffixes": CLEAN.replace("x,y,z", "x_pos,y_pos,z_pos"),
    "cloudcompare": "//" + CLEAN,
    "numpy": "# made today\n# " + CLEAN.replace(",", " "),
    "titles": "Run 7, 12 May 2021,,\n,,,\nsep=,\n" + CLEAN,
    "comments": CLEAN.replace("\n1.5", "\n# checked, 1, 2, 3\n1.5") + "% the end\n",
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "mark and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "closing delimiter": CLEAN.replace("\n", ",\n"),
    "joined files": CLEAN.replace("\n1.5", "\nx,y,z,heat\n1.5"),
    "fortran": CLEAN.replace("0.003", "3.0D-03").replace("0.5,1", "+.5,1"),
    "typeset minus": CLEAN.replace("-", "−"),
}


def open_text(directory, text, encoding="utf-8", **options):
    (directory / "table.csv").write_bytes(text.encode(encoding))
    return lv.open_particles(directory / "table.csv", **options)


def get_columns(ds):
    return {name: variable.values.tolist() for name, variable in ds.variables.items()}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_parses_to_same_values(tmp_path, dialect):
    ds = open_text(tmp_path, DIALECTS[dialect])
    assert get_columns(ds) == EXPECTED
    assert ds.attrs["box_min"].tolist() == [0.5, 1, -2.25]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "header", ["x (µm);y (µm);z [µm];heat (°C)\n", "x;y;z;heat\nµm;µm;µm;°C\n"]
)
def test_units_and_encodings(tmp_path, encoding, header):
    ds = open_text(tmp_path, header + GERMAN.partition("\n")[2], encoding)
    assert get_columns(ds) == EXPECTED
    assert (ds["z"].attrs["units"], ds["heat"].attrs["units"]) == ("µm", "°C")


def test_tables_without_a_header(tmp_path):
    assert get_columns(open_text(tmp_path, "1 2 3\n4 5 6\n")) == {
        "x": [1, 4],
        "y": [2, 5],
        "z": [3, 6],
    }
    named = open_text(tmp_path, ROWS, positions=["column_1", "column_2", "column_3"])
    assert get_columns(named.rename(column_4="heat")) == EXPECTED


def test_pandas_range_header_is_skipped(tmp_path):
    text = pd.DataFrame([[0.5, 1, 2], [3, 4, 5]]).to_csv(index=False)
    assert get_columns(open_text(tmp_path, text)) == {"x": [0.5, 3], "y": [1, 4], "z": [2, 5]}
    assert open_text(tmp_path, "0,1,2\n0,1,3\n")["z"].values.tolist() == [2, 3]


def test_series_may_have_dates_or_one_column(tmp_path):
    def open_series(text, name):
        (tmp_path / "a.csv").write_text(text)
        return open_table(str(tmp_path / "a.csv"), None, require_columns([name]), "t")

    ds = open_series("Buoy 7\ndate;heat\n2020-01-31;1,5\n2020-02-01;2\n", "date")
    np.testing.assert_array_equal(ds["date"], np.array(["2020-01-31", "2020-02-01"], "M8[us]"))
    assert ds["heat"].values.tolist() == [1.5, 2]
    assert get_columns(open_series("heat\n1.5\n2\n", "heat")) == {"heat": [1.5, 2]}
    with pytest.raises(lv.InputError, match=r"line 2: '01/02/2020' .* dates like"):
        open_series("date,heat\n01/02/2020,1.5\n", "date")


def test_table_extent_is_not_used_as_period(tmp_path):
    with pytest.raises(lv.InputError, match="need their box"):
        lv.as_particles(open_text(tmp_path, CLEAN), periodic=True)


def test_missing_values_text_and_large_ids_are_preserved(tmp_path):
    text = "heat,id,x,y,a/b\n#N/A,9007199254740993,1,2,oak\n,2,3,4,\n5,3,5,6,#7\n"
    ds = open_text(tmp_path, text)
    np.testing.assert_array_equal(ds["heat"], [np.nan, np.nan, 5])
    assert ds["id"].values.tolist() == [9007199254740993, 2, 3]
    assert ds["a_b"].values.tolist() == ["oak", "", "#7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS, "no line that names its 4 columns"),
        (CLEAN + "1,2\n", "line 5: '1,2' has 2 values, where the rows have 4"),
        (CLEAN + "Total,,,9\n", "line 5: 'Total' is not a number .* column 'x'"),
        (CLEAN.replace("1200.5", "n.d."), "line 2: 'n.d.' is not a number"),
        ("1 2 oops\n3 4 5\n6 7 8\n", "line 1: 'oops'"),
        (GERMAN.replace("1,5", "1.5"), "line 3: '1.5' is not a number with ','"),
        ("x;y\n1.234;5\n2.500;6\n", "line 2: '1.234' may have a decimal mark or a thousands"),
        ("x,y,x\n1,2,3\n", "two columns are named 'x'"),
        ("x y kinetic energy\n1 2 3\n", "line 1 names 4 columns, but the rows have 3"),
        ("a,b,c\n1,2,3\n", "found no coordinates x and y among a, b, c"),
        ("x (m),y (km)\n1,2\n", "different units"),
        ("x,y\n", "no rows"),
        ("name,x,y\noak,1,2\nash,3,4\nTotal,4,6\n,,\n", "last row begins 'Total'"),
        ("x,y,heat\n1,2,(3.5)\n3,4,2.5-\n5,6,7\n", r"line 2: '\(3.5\)' is not a number"),
    ],
)
def test_ambiguous_or_malformed_table_error_names_cause(tmp_path, text, message):
    with pytest.raises(lv.InputError, match=rf"table\.csv: .*{message}"):
        open_text(tmp_path, text)


def test_decimal_argument_resolves_ambiguity(tmp_path):
    for mark, x in ((".", 1.234), (",", 1234)):
        assert open_text(tmp_path, "x;y\n1.234;5\n", decimal=mark)["x"].values.tolist() == [x]


def test_blocks_agree_on_types_and_are_read_by_workers(tmp_path, monkeypatch, client):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 100)
    rows = [f"{k},{k},{k if k < 50 else k + 0.5},{'late' * (k > 40)}\n" for k in range(60)]
    text = "x,y,heat,note\n" + "".join(rows) + "\n" * 300
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text.encode()))
    ds = lv.open_particles(tmp_path / "a.csv.gz")
    assert len(ds.chunks["particle"]) > 5
    assert ds["heat"].values.tolist() == [k if k < 50 else k + 0.5 for k in range(60)]
    assert ds["note"].values.tolist() == [""] * 41 + ["late"] * 19
    with pytest.raises(lv.InputError, match="line 57: 'oops'"):
        open_text(tmp_path, text.replace("55,55,", "55,oops,"))


@given(
    arrays.arrays(
        np.float64,
        st.tuples(st.integers(1, 30), st.just(4)),
        elements=st.floats(-1e30, 1e30, allow_subnormal=False),
    ),
    st.sampled_from([",.", ";,", ";.", "\t.", "\t,", " .", " ,"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_pandas_csv_round_trips_exactly(tmp_path_factory, values, marks, ending):
    table = pd.DataFrame([[0.25] * 4, *values], columns=list(EXPECTED))
    text = table.to_csv(sep=marks[0], decimal=marks[1], lineterminator=ending, index=False)
    assert get_columns(open_text(tmp_path_factory.mktemp("table"), text)) == table.to_dict("list")


def test_real_catalogue_matches_pandas(data):
    path = data / "particles/abacus_mini_halos.csv"
    expected = pd.read_csv(path).to_dict("list")
    assert get_columns(lv.open_particles(path)) == expected
