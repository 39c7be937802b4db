"""Files as people save them, to the JSON that is sent."""

import json

import pytest

from gateway.batch.folder import Folder
from gateway.batch.json_lines import JsonLines
from gateway.batch.table import Format, Table
from gateway.batch.target import Target
from gateway.errors import SetupError
from gateway.tensors.model import TensorSpec


def model(**inputs):
    specs = {name: TensorSpec(name, *spec) for name, spec in inputs.items()}
    return Target("m", specs, {})


NAMED = model(TEXT=("BYTES", (1,)), A=("FP32", (1,)))
VECTOR = model(X=("FP32", (2,)))
CLEAN = 'id,TEXT,A\n007,"é, ""b"";\nc",1.5\n008,d,-2\n'


@pytest.fixture
def read(tmp_path):
    def read(text, target=NAMED, keep=(), **said):
        (path := tmp_path / "in.csv").write_bytes(text if type(text) is bytes else text.encode())
        rows = Table(path, Format(**said), target, list(keep)).rows(0)
        return [
            str(row.fault)
            if row.fault
            else row.kept | {k: v.decode() for k, v in row.values.items()}
            for row in rows
        ]

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        'id,TEXT,A\r\n007,"é, ""b"";\nc",1.5\r\n\r\n,,\r\n008,d,-2',
        'id;TEXT;A\n007;"é, ""b"";\nc";1,5\n008;d;-2\n',
        'id\tTEXT\tA\n007\t"é, ""b"";\nc"\t1.5\n008\td\t-2\n',
        'sep=:\nid:TEXT:A\n007:"é, ""b"";\nc":1.5\n008:d:-2\n',
        'ID, "Text", a \n007, "é, ""b"";\nc", 1.5\n008, d, -2\n',
        'A,TEXT,id,\n1.5,"é, ""b"";\nc",007,\n\u22122,d,008,\n',
        'A "report", by id,,\n\n' + CLEAN,
    ],
)
def test_a_table_gives_the_same_rows_however_it_is_saved(read, text):
    assert read(text, keep=["id"]) == [
        {"id": "007", "TEXT": json.dumps('é, "b";\nc', ensure_ascii=False), "A": "1.5"},
        {"id": "008", "TEXT": '"d"', "A": "-2"},
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a,b\n1.5,2\n3,4.5\n", {}),
        ("x,y\n1.5,2\n3,4.5\n", {}),
        ("Title\n\na;b\n1,5;2\n3;4,5\n", {}),
        ("Title,,\na,b,\n1.5,2,\n3,4.5,\n", {}),
        ('X\n"[1.5, 2]"\n"[3, 4.5]"\n', {}),
        ("1,5;2\n3;4,5\n", {"header": 0}),
        ("0,1\n1.5,2\n3,4.5\n", {"header": 1}),
        ("by,me\na,b\n1.5,2\n3,4.5\n", {"header": 2}),
    ],
)
def test_columns_fill_a_vector(read, text, said):
    assert read(text, VECTOR, **said) == [{"X": "[1.5,2]"}, {"X": "[3,4.5]"}]


def test_a_vector_gets_the_leading_axis_of_a_model_that_does_not_batch(read):
    assert read("a,b\n1,2\n", model(X=("FP32", (-1, 2)))) == [{"X": "[[1,2]]"}]


@pytest.mark.parametrize(
    ("datatype", "cell", "sent"),
    [
        ("UINT64", "18446744073709551615", "18446744073709551615"),
        ("FP64", "0.12345678901234567890123", "0.12345678901234567890123"),
        ("INT32", " +007 ", "7"),
        ("FP32", "-.5", "-0.5"),
        ("FP32", "1,234.5", "1234.5"),
        ("FP32", "1.234,5", "1234.5"),
        ("FP32", "1\xa0234,567", "1234.567"),
        ("FP32", "1,234E+03", "1.234E+03"),
        ("FP32", "0,125", "0.125"),
        ("FP32", "-inf", '"-Infinity"'),
        ("BOOL", "TRUE", "true"),
        ("BYTES", "", '""'),
        ("BYTES", " [1] ", '" [1] "'),
    ],
)
def test_a_cell_keeps_every_digit(read, datatype, cell, sent):
    assert read(f"id;V\n1;{cell}\n", model(V=(datatype, (1,))), ["id"]) == [{"id": "1", "V": sent}]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("", "empty"), ("n/a", "not a number"), ("1.23457E+17", "spreadsheet"), ("1,2,3", "not a n")],
)
def test_a_bad_cell_names_its_input_and_spares_the_next_row(read, cell, cause):
    bad, good = read(f"id;V\n1;{cell}\n2;5\n", model(V=("INT64", (1,))), ["id"])
    assert bad.startswith('input "V", column "V": ') and cause in bad
    assert good == {"id": "2", "V": "5"}


def test_an_empty_optional_cell_is_left_out_and_a_cell_too_many_is_an_error(read):
    target = model(A=("FP32", (1,)), B=("FP32", (1,), False, True))
    first, second = read("A,B\n1,\n1,2,3\n", target)
    assert first == {"A": "1"} and "3 cells, and the header has 2" in second


def test_a_doubtful_number_follows_the_file_or_the_flag(read):
    assert read("TEXT;A\na;1,234\nb;0,5\n")[0]["A"] == "1.234"
    assert read("TEXT,A\na,1.234\n")[0]["A"] == "1.234"
    assert read("TEXT;A\na;1,234\n", decimal=".")[0]["A"] == "1234"
    assert read("TEXT;A\na;1.234\n", decimal=",")[0]["A"] == "1234"


def test_another_encoding_needs_its_name(read):
    with pytest.raises(SetupError, match="--encoding cp1252"):
        read(text := "TEXT,A\né,1\n".encode("cp1252"))
    assert read(text, encoding="cp1252")[0]["TEXT"] == '"é"'


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ('TEXT,A\na,1\nb,"1,234"\n', NAMED, 'line 3: "1,234" .* --decimal'),
        ("TEXT;A\na;1.234\n", NAMED, "--decimal"),
        ("TEXT;A\na;1,234\nb;0.5\n", NAMED, "--decimal"),
        (CLEAN, NAMED, 'add --keep "id"'),
        ("TEXT\na\n", NAMED, 'no column is named after input "A"'),
        ("TEXT,A,A\na,1,2\n", NAMED, '2 columns are named "A"'),
        ('TEXT,A\n"a,1\nb,2\n', NAMED, "line 2: a quoted value does not end"),
        ("a,b\n1,2\n", model(Z=("FP32", (1,))), '"Z"'),
        ("", NAMED, "no header"),
        ("1,2\n3,4\n", VECTOR, "--header 0"),
        ("a,b\ncm,kg\n1,2\n", VECTOR, "line 1 or line 2"),
        ("id,a,b\n1,2,3\n", VECTOR, "takes 2 values, and 3 columns"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(read, text, target, message):
    with pytest.raises(SetupError, match=message):
        read(text, target)


def test_json_lines_keep_their_digits_and_fail_one_by_one(tmp_path):
    lines = [
        '{"A": 1.10000000000000000001}',
        "",
        "{",
        "[1]",
        '{"A":1,"A":2}',
        '{"B":1}',
        "[" * 9999,
    ]
    (path := tmp_path / "in.jsonl").write_text("\r\n".join(lines), "utf-16")
    good, *bad = JsonLines(path, None, NAMED, []).rows(0)
    assert good.values == {"A": b"1.10000000000000000001"}
    assert [row.number for row in bad] == [2, 3, 4, 5, 6]
    causes = ["not valid JSON", "not a JSON object", "twice", "not an input", "deeply"]
    assert all(cause in str(row.fault) for cause, row in zip(causes, bad, strict=True))


def test_a_folder_is_read_in_order_and_a_change_is_noticed(tmp_path):
    (tmp_path / "b").mkdir()
    for name in ("c", "b/1", ".hidden", "a"):
        (tmp_path / name).write_text(name)
    folder = Folder(tmp_path, VECTOR)
    assert [(row.number, row.file) for row in folder.rows(1)] == [(2, b"b/1"), (3, b"c")]
    (tmp_path / "c").write_text("longer")
    assert Folder(tmp_path, VECTOR).fingerprint != folder.fingerprint
    with pytest.raises(SetupError, match="changed during the run"):
        list(folder.rows(0))


TEXTS, ONE_TEXT = model(X=("BYTES", (-1, 2))), model(X=("BYTES", (1,)))


@pytest.mark.parametrize(
    ("text", "target", "phrase"),
    [
        ("a,b\nred,y\nblue,x\nred,y\n", TEXTS, "may be a header or a row"),
        ("red,x\nblue,y\n", TEXTS, "may be a header or a row"),
        ("review\ngood\nbad\nX\nfine\n", ONE_TEXT, "the lines above it look like rows"),
    ],
)
def test_a_value_that_equals_an_inputs_name_makes_no_header(read, text, target, phrase):
    with pytest.raises(SetupError, match=phrase):
        read(text, target)


def test_quotes_that_may_swallow_rows_need_the_users_word(read):
    text = 'id\tX\n1\t"Great tv\n2\tit is 32"\n'
    with pytest.raises(SetupError, match=r"line 2: .*--quotes none"):
        read(text, ONE_TEXT, ["id"])
    assert [row["id"] for row in read(text, ONE_TEXT, ["id"], quotes="none")] == ["1", "2"]
    assert len(read(text, ONE_TEXT, ["id"], quotes="csv")) == 1


def test_a_column_with_no_name_is_kept_by_its_number(read):
    assert read(",a,b\n0,1,2\n", VECTOR) == ["column 1 has no name; give it one, or add --keep 1"]
    assert read(",a,b\n0,1,2\n", VECTOR, ["1"]) == [{"1": "0", "X": "[1,2]"}]


@pytest.mark.parametrize(
    ("header", "stray"),
    [
        ("id,t1,t2", "id"),
        ("p0,p1,label", "label"),
        ("a,User ID,b", "User ID"),
        ("PassengerId,age,fare", "PassengerId"),
        ("customerID,a,b", "customerID"),
        ("id_user,a,b", "id_user"),
        ("UUID,a,b", "UUID"),
        ("s3_id,t1,t2", "s3_id"),
        ("Unnamed: 0,age,co2", "Unnamed: 0"),
        ("index,x,y", "index"),
        ("\uff29\uff24,a,b", "\uff29\uff24"),
        ("顧客\uff3f\uff29\uff24,a,b", "顧客\uff3f\uff29\uff24"),
    ],
)
def test_a_vector_of_any_length_takes_no_column_that_is_unlike_the_others(read, header, stray):
    text, target = f"{header}\n7,7,7\n", model(X=("FP32", (-1,)))
    with pytest.raises(SetupError, match=f'add --keep "{stray}"'):
        read(text, target)
    assert read(text, target, keep=[stray]) == [{stray: "7", "X": "[7,7]"}]


@pytest.mark.parametrize(
    "header",
    [
        "a,b,c",
        "x1,y1,x2",
        "height,valid,co2",
        "ACID,GRID,pH",
        "id_1,id_2,id_3",
        "t1_id,t2_id,t10_id",
    ],
)
def test_it_takes_columns_that_are_alike(read, header):
    assert read(f"{header}\n1,2,3\n", model(X=("FP32", (-1,)))) == [{"X": "[1,2,3]"}]


def test_pandas_unnamed_columns_may_begin_with_its_index(read):
    with pytest.raises(SetupError, match='add --keep "Unnamed: 0"'):
        read("Unnamed: 0,Unnamed: 1\n0,7\n", model(X=("FP32", (-1,))))
