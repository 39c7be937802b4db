from contextlib import closing

import pytest

from gateway.batch.output import Job, Output
from gateway.batch.rows import Row
from gateway.errors import SetupError

JOB = Job("input", "model", "flags")
ANSWER, ERROR = {"outputs": {"Y": ["a"]}}, {"error": "no", "code": "invalid_request"}


def finish(path, job=JOB):
    with closing(Output(path, job)) as output:
        for number in range(3, output.written, -1):
            output.add([Row(number)], [ERROR if number == 2 else ANSWER])
    return output


@pytest.fixture
def out(tmp_path):
    return finish(tmp_path / "out.jsonl").path


def test_cut_at_any_byte_it_ends_the_same(out):
    whole = out.read_bytes()
    assert [line[:9] for line in whole.splitlines()] == [b'{"row":%d,' % n for n in (1, 2, 3)]
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size])
        assert finish(out).failed == 1
        assert out.read_bytes() == whole


@pytest.mark.parametrize("field", Job._fields)
def test_another_job_is_refused_until_the_output_is_removed(out, field):
    with pytest.raises(SetupError, match="to start again"):
        finish(out, other := JOB._replace(**{field: "other"}))
    out.unlink()
    assert finish(out, other).written == 3


@pytest.mark.parametrize("text", ["notes", "notes\n", '{"row":1,"outputs":{}}\n'])
@pytest.mark.parametrize("name", ["out.jsonl", "other.jsonl", "out.jsonl.state"])
def test_a_file_that_is_not_ours_stays_as_it_is(out, name, text):
    (path := out.with_name(name)).write_text(text)
    with pytest.raises(SetupError, match="give another --out"):
        finish(out.with_name(name.removesuffix(".state")))
    assert path.read_text() == text and not out.with_name("other.jsonl.state").exists()


def test_one_run_at_a_time_under_any_name(out):
    (link := out.with_name("link")).symlink_to(out)
    with closing(Output(out, JOB)), pytest.raises(SetupError, match="another run"):
        finish(link)


async def test_it_remembers_exactly_which_rows_may_have_run(tmp_path):
    with closing(Output(tmp_path / "out", JOB)) as output:
        await output.note_sent(1, True)
        await output.note_sent(2, True)
        output.add([Row(1)], [ANSWER])
        await output.note_sent(4, True)
        await output.note_sent(3, True)
        await output.note_sent(3, False)
    with closing(Output(tmp_path / "out", JOB)) as output:
        assert [n for n in range(2, 7) if output.may_have_run(n)] == [2, 4]
