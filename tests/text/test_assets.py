import asyncio
import codecs
import json
import os
import subprocess
import sys

import pytest

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.errors import SetupError, Unavailable
from gateway.text.assets import AssetCache, check_text_settings, load
from gateway.text.chat import Chat, Message
from tests.text.samples import write_tokenizer

HI = Chat([Message("user", [""])])


def assets(**text):
    return load("m", TextOfModel(**text))


def test_where_the_limit_comes_from(tmp_path):
    folder = write_tokenizer(tmp_path / "a")
    assert assets(tokenizer=folder).limit == 20
    assert assets(tokenizer=folder, max_input_tokens=99).limit == 99
    (tmp_path / "a/sentence_bert_config.json").write_text('{"max_seq_length": 10}')
    assert assets(tokenizer=folder).limit == 10
    assert assets(tokenizer=write_tokenizer(tmp_path / "b", model_max_length=10**30)).limit == 6


def test_where_the_template_comes_from(tmp_path):
    def prompt(**text):
        return assets(tokenizer=folder, **text).template.render(HI, 99)

    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "config"}]
    folder = write_tokenizer(tmp_path, chat_template=named)
    assert prompt() == "config"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert prompt() == "file"
    (own := tmp_path / "own.json").write_text(json.dumps({"chat_template": "own{{ eos_token }}"}))
    assert prompt(chat_template=own) == "own</s>"


def test_files_are_utf_8_and_may_begin_with_a_byte_order_mark(tmp_path):
    folder = write_tokenizer(tmp_path)
    (template := tmp_path / "chat_template.jinja").write_bytes("é\r\nb\r\n".encode())
    for file in tmp_path.iterdir():
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    loaded = assets(tokenizer=folder)
    assert (loaded.template.render(HI, 99), loaded.limit) == ("é\nb", 20)
    template.write_text("é", "utf-16")
    with pytest.raises(SetupError, match="jinja is not UTF-8 text; save it so"):
        assets(tokenizer=folder)


def test_the_first_token_is_not_sent_twice(tmp_path):
    adds_it = assets(tokenizer=write_tokenizer(tmp_path / "a", bos_token="[CLS]")).tokenizer
    assert adds_it.added_bos == "[CLS]"
    does_not = assets(tokenizer=write_tokenizer(tmp_path / "b", bos_token="[UNK]")).tokenizer
    assert does_not.added_bos == ""


def test_a_text_is_cut_to_a_number_of_tokens(tmp_path):
    tokenizer = assets(tokenizer=write_tokenizer(tmp_path)).tokenizer
    text = "a" * 100 + " b c d"
    cuts = [(text[:101], 1), (text[:103], 2), (text, 4)]
    assert [tokenizer.cut(text, n) for n in (1, 2, 9)] == cuts


@pytest.mark.parametrize(
    ("text", "files", "phrase"),
    [
        ({"pooling": "mean"}, {}, "models.m.pooling needs models.m.tokenizer"),
        ({"tokenizer": "./nowhere"}, {}, "models.m.tokenizer: there is no folder"),
        ({"tokenizer": "."}, {}, "cannot read tokenizer.json"),
        ({"tokenizer": "."}, {"tokenizer.json": "{}"}, "is not a tokenizer"),
        ({"tokenizer": "t.json"}, {"t.json": "{}"}, "name the folder"),
        ({"chat_template": "t"}, {}, "models.m.chat_template: cannot read"),
        ({"chat_template": "t"}, {"t": " "}, "holds no chat template"),
        ({"chat_template": "t"}, {"t": "a\n{% if %}"}, "line 2 of the chat template"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, monkeypatch, text, files, phrase):
    monkeypatch.chdir(tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(SetupError, match=phrase):
        check_text_settings(Settings(models={"m": text}))


@pytest.mark.parametrize(
    ("missing", "phrase"),
    [("jinja2", "needs the `text` extra"), ("nothing", "could not be fetched")],
)
def test_the_start_stops_without_the_extra_or_the_tokenizer(tmp_path, missing, phrase):
    code = f"import sys; sys.modules['{missing}'] = None; from gateway.cli import main; main()"
    env = {"GATEWAY_MODELS__M__TOKENIZER": "a/b", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", code, "serve"],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert run.returncode == 1
    assert "models.m.tokenizer" in run.stderr and phrase in run.stderr
    assert "Traceback" not in run.stderr


async def test_a_load_outlives_its_first_caller_and_a_failed_one_is_tried_again(tmp_path):
    cache, text = AssetCache(), TextOfModel(tokenizer=str(tmp_path))
    with pytest.raises(Unavailable, match="cannot be loaded"):
        await cache.get("m", text)
    write_tokenizer(tmp_path)
    first, second = (asyncio.create_task(cache.get("m", text)) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    assert await second is await cache.get("m", text)
