"""`batch` reads a damaged file or refuses it with a message. Each row is valid JSON or a fault."""

import contextlib
import json
import os
import random
from decimal import Decimal

import orjson
import pytest

from gateway.batch import cells, command
from gateway.batch.json_lines import JsonLines
from gateway.batch.output import Job, Output
from gateway.batch.rows import BadRow, Row
from gateway.batch.table import Format, Table
from gateway.batch.target import Target
from gateway.tensors.model import TensorSpec
from tests.support.damage import ROUNDS, SPLINTERS, damage, refusals, rewrite, splice


def model(**inputs):
    return Target("m", {name: TensorSpec(name, *spec) for name, spec in inputs.items()}, {})


NAMED = model(T=("BYTES", (1,)), A=("FP32", (1,)), L=("INT64", (-1,)))
IN_TABLES = [*SPLINTERS, b";", b"\t", b"\r", b"\n", b'""', b" ", b"sep=", b"1,234", b"\xef\xbb\xbf"]
TABLES = {
    "named": (NAMED, ["id"], 'Title\n\nid,T,A,L\n007,"é, ""b""\nc",1.5,"[1, 2]"\n8,d,-2e3,3\n'),
    "semicolons": (model(X=("FP32", (2,))), [], "sep=;\r\nx;y\r\n1,5;1.234,5\r\nNaN;\u22122\r\n"),
    "tabs": (model(X=("BOOL", (1, -1))), ["1"], "\ta\tb\n0\ttrue\t0\n1\tFALSE\t1\n"),
}
FORMATS = [Format(header=0), Format(header=2), Format(quotes="none"), Format("cp1252", ",", ",")]


def check_rows(source):
    rows = list(source.rows(0))
    assert [row.number for row in rows] == list(range(1, source.total + 1))
    for row in rows:
        orjson.dumps([row.kept, str(row.fault)])
        for value in () if row.fault else row.values.values():
            json.loads(value, parse_int=str, parse_constant=pytest.fail)
    return rows


@pytest.mark.parametrize("case", TABLES)
def test_damaged_tables(tmp_path, case):
    def read(given):
        rewrite(path, given[0])
        return check_rows(Table(path, given[1], target, keep))

    def damaged():
        valid = text.encode("utf-16" if rng.random() < 0.1 else "utf-8")
        said = rng.choice(FORMATS) if rng.random() < 0.3 else Format()
        return splice(valid, rng, IN_TABLES), said

    (target, keep, text), rng, path = TABLES[case], random.Random(case), tmp_path / "in.csv"
    assert [row.fault for row in read((text.encode(), Format()))] == [None, None]
    assert 0.1 < refusals(read, (damaged() for _ in range(ROUNDS // 10))) < 0.9


def test_a_damaged_cell_that_is_read_keeps_its_digits():
    def read(cell):
        number = json.loads(cells.to_json(cell, "FP32", rng.choice([".,", ",.", ","])), **exact)
        if isinstance(number, Decimal):
            written = "".join(filter(str.isdigit, cell.lower().partition("e")[0]))
            assert "".join(map(str, number.as_tuple().digits)).lstrip("0") == written.lstrip("0")

    rng, exact = random.Random(0), {"parse_int": Decimal, "parse_float": Decimal}
    splinters = [*".,-+ 'eE0_\xa0\u2212\u0663\xb2", "000", "inf"]
    splinters, valid = [*map(str.encode, splinters)], [b"-1,234.50", b"1.234.567,8", b"007e-3"]
    damaged = (splice(rng.choice(valid), rng, splinters) for _ in range(ROUNDS))
    assert 0.2 < refusals(read, (each.decode(errors="replace") for each in damaged), BadRow) < 0.9


def test_damaged_json_lines(tmp_path):
    def read(content):
        rewrite(path, content)
        source = JsonLines(path, None, NAMED, ["id"])
        lines = [line for line in source.lines() if line.strip()]
        for row, line in zip(check_rows(source), lines, strict=True):
            faults.add(type(row.fault).__name__)
            if not row.fault:
                given = json.loads(line, **exact)
                sent = {name: json.loads(value, **exact) for name, value in row.values.items()}
                assert sent | {"id": given["id"]} == given

    exact = dict.fromkeys(["parse_int", "parse_float", "parse_constant"], str)
    valid = b'{"id": 7, "T": {"b64": "/w=="}, "A": 0.10, "L": [[1], [2]]}\n\n{"id": "\\u00e9"}\n'
    rng, path, faults = random.Random(0), tmp_path / "in.jsonl", set()
    splinters = [*SPLINTERS, b"[" * 2000, b"[" * 300 + b"]" * 300, b'"id":1,', b"9" * 5000]
    assert 0 < refusals(read, (damage(valid, rng, splinters) for _ in range(ROUNDS // 3))) < 0.5
    assert faults == {"NoneType", "BadRow", "Misfit"}


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.state"])
def test_a_run_that_goes_on_from_damaged_files(tmp_path, monkeypatch, name):
    def run(last):
        with contextlib.closing(Output(tmp_path / "out.jsonl", Job("a", "m", "f"))) as output:
            for number in range(output.written + 1, last + 1):
                output.may_have_run(number)
                answer = {"error": "no", "code": "a"} if number == 2 else {"outputs": {"Y": [1]}}
                output.add([Row(number, {"id": "7"})], [answer])
        command._sum_up(output, 0, 1)

    def read(content):
        for file, whole in files.items():
            rewrite(file, content if file.name == name else whole)
        run(4)
        lines = (tmp_path / "out.jsonl").read_bytes().split(b"\n")[:-1]
        assert [line[:9] for line in lines] == [b'{"row":%d,' % n for n in (1, 2, 3, 4)]
        assert b"\0" not in b"".join(lines)

    for call in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, call, lambda _: None)
    monkeypatch.setattr(os, "write", lambda *_: 0)  # the summary
    run(3)
    rng, files = random.Random(name), {file: file.read_bytes() for file in tmp_path.iterdir()}
    valid = files[tmp_path / name].rstrip(b" ")
    assert 0.5 < refusals(read, (damage(valid, rng) for _ in range(ROUNDS // 5))) < 1
