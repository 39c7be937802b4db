import threading

import pytest

from gateway.errors import InvalidRequest
from gateway.tensors.offload import Abandoned, abandoned
from gateway.text.chat import Chat, Message
from gateway.text.template import ChatTemplate


def render(source, text=""):
    template = ChatTemplate(source, {"bos_token": "<s>"})
    return template.render(Chat([Message("user", [text])]), limit=1000)


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        ("{{ bos_token }}\r\n  {% if add_generation_prompt %}\r\nx{% endif %}", "<s>\nx"),
        ("{{ '< é >' | tojson }}", '"< é >"'),
        ("{% for n in range(9) %}{{ n }}{% break %}{% endfor %}", "0"),
        ("{% generation %}a{% endgeneration %}{{ '-' * 2 }}{{ 2 ** 3 }}", "a--8"),
        ("{{ strftime_now('%Y') | length }}{% if tools is not none %}tools{% endif %}", "4"),
    ],
)
def test_what_templates_expect_of_transformers(source, prompt):
    assert render(source) == prompt


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses.*Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'pyproject.toml' %}", "no loader"),
        ("{{ 'a' * 10 ** 7 }}", "too often"),
        ("{{ 9 ** 99999 }}", "too large"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_the_sandbox(source, phrase):
    with pytest.raises(InvalidRequest, match=phrase):
        render(source)


def test_a_template_stops_at_the_limit():
    assert render("{{ 'a' * 1000 }}") == "a" * 1000
    assert render("{{ 'a' * 1001 }}{{ raise_exception('it went on') }}") is None


@pytest.mark.parametrize("items", ["range(9999)", "numbers"])
def test_an_endless_template_stops_when_its_caller_has_gone(items):
    loops = f"{{% for a in {items} %}}" * 2 + "{% endfor %}" * 2
    template = ChatTemplate("{% set numbers = range(9999) %}" + loops, {})
    token = abandoned.set(flag := threading.Event())
    threading.Timer(0.01, flag.set).start()
    try:
        with pytest.raises(Abandoned):
            template.render(Chat([Message("user", ["a"])]), limit=1000)
    finally:
        abandoned.reset(token)
