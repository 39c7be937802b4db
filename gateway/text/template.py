"""Makes a prompt of a chat, with a model's template. Importing this needs the extra `text`."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from gateway.errors import InvalidRequest
from gateway.tensors.offload import stop_if_abandoned
from gateway.text.chat import Chat, Message
from gateway.text.escape import Escaper
from gateway.text.long_text import tail
from gateway.text.sandbox import GLOBALS, Program

SPECIAL_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}

# What marks a turn need not be a special token, or a token at all, as with Llama 2's [INST].
_MARKUP = re.compile(r"<<?/?(?:[^\s<>]{1,40}|[A-Z][A-Z ]{1,40})>>?|\[/?[A-Z_]{2,30}\]")
_BARS = ("<|", "<\uff5c")
# These mark no turn, and templates look for them in a message.
_REASONING = {"<think>", "</think>", "<thinking>", "</thinking>"}
_IN_AN_ANSWER = {"<tool_call>", "</tool_call>"}

Form = Callable[[list[str]], Any]


def _as_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


# The forms in which templates read a message's content: a string, parts, and the first part alone.
_FORMS: tuple[Form, ...] = "\n".join, _as_parts, lambda texts: _as_parts(["\n".join(texts)])
_TELLING_LENGTH = 12
_MARKS = ["first-7f3a9c", "second-7f3a9c"]
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _MARKS[0], "arguments": {}}}
# Conversations in which to try each role. A template may insist on a system message, or refuse it.
_TRIALS = {
    "user": [["user"], ["system", "user"]],
    "system": [["system", "user"]],
    "assistant": [["user", "assistant", "user"], ["system", "user", "assistant", "user"]],
    "tool": [["user", "assistant", "tool"], ["system", "user", "assistant", "tool"]],
}


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        reserved: Collection[str] = (),
        added: Collection[str] | None = None,
    ) -> None:
        """`reserved` and `added` are a tokenizer's special tokens, and all its added ones."""
        self.program = program = Program(source, special_tokens)
        self.own_names = {"messages", "tools", "add_generation_prompt", *GLOBALS}
        self.own_names |= {*SPECIAL_TOKENS, *special_tokens}
        self._literals = literals = "\n".join(program.literals)
        markup = set(_MARKUP.findall(literals))
        if added is None:  # no tokenizer tells, so the usual shape of a token must
            markup.update(_BARS)
        markup.update(t for t in added or () if t.startswith(_BARS) or t in literals)
        markup = {token for token in markup if not token.isalnum()} - _REASONING
        reserved = {*reserved, *special_tokens.values()}
        writes_tags = any(each.endswith(("<", "</")) for each in program.literals)
        tags = {*reserved, *_BARS} if writes_tags else ()
        self._escaper = Escaper(markup | reserved, program.deleted, tags)
        self._answer_escaper = Escaper(markup - _IN_AN_ANSWER | reserved, program.deleted)

    def render(self, chat: Chat, limit: int) -> str | None:
        """The prompt for the assistant's next message. None if it is over `limit` characters."""
        if self._is_far_over(chat, limit):
            return None
        messages, names = self._arguments(chat)
        prompt = _joined(self.program.run(messages, names), limit)
        last = chat.messages[-1]
        if prompt is not None and any(last.parts) and not self._plainly_has_last(chat, prompt):
            other = messages[-1] | {"content": self._forms[last.role](_MARKS[:1])}
            if other != messages[-1] and self._gives([*messages[:-1], other], names, prompt):
                raise InvalidRequest(
                    f'the model\'s chat template leaves out the last message, of role "{last.role}"'
                    "; end with a user's message, or ask the gateway's operator to check the "
                    "template"
                )
        return prompt

    def _plainly_has_last(self, chat: Chat, prompt: str) -> bool:
        """This saves most requests a second run of the template."""
        *earlier, last = chat.messages
        words = tail(last.parts[-1], 200).strip()
        if len(words) < _TELLING_LENGTH or words not in prompt or words in self._literals:
            return False
        data = words.encode()
        return not any(data in part.encode() for each in earlier for part in each.parts)

    def _is_far_over(self, chat: Chat, limit: int) -> bool:
        """Tries the end of each text, since a template copies what it gets several times.

        The messages' length does not tell: it may drop some, or the reasoning at their start.
        """
        size = sum(len(part) for message in chat.messages for part in message.parts)
        with contextlib.suppress(InvalidRequest):  # it may accept the whole messages
            if size > 2 * limit:
                shortened = self._arguments(chat, 2 * limit / size)
                return _joined(self.program.run(*shortened), limit) is None
        return False

    def _arguments(self, chat: Chat, share: float = 1) -> tuple[list[Any], dict[str, Any]]:
        """With the last `share` of each text."""
        last = len(chat.messages) - 1
        messages = [self._message(each, share, n < last) for n, each in enumerate(chat.messages)]
        return messages, self._escaper.value(chat.variables | {"tools": chat.tools})

    def _message(self, message: Message, share: float, followed: bool) -> dict[str, Any]:
        stop_if_abandoned()
        escaper = self._answer_escaper if message.role == "assistant" else self._escaper
        texts = [
            escaper.text(tail(part, int(len(part) * share)), followed or n < len(message.parts))
            for n, part in enumerate(message.parts, 1)
        ]
        is_call = "tool_calls" in message.more and not any(texts)
        content = self._content_of_a_call if is_call else self._forms[message.role](texts or [""])
        return {"role": message.role, "content": content, **self._escaper.value(message.more)}

    def _gives(self, messages: list[Any], names: dict[str, Any], prompt: str) -> bool:
        position = 0
        with contextlib.suppress(InvalidRequest):
            for piece in self.program.run(messages, names):
                if not prompt.startswith(piece, position):
                    return False
                position += len(piece)
            return position == len(prompt)
        return False

    # These run the template, so they wait for a request, whose deadline can stop it.

    @functools.cached_property
    def _forms(self) -> dict[str, Form]:
        """For each role, the first form whose text reaches the prompt."""
        forms: dict[str, Form] = {}
        for role, trials in _TRIALS.items():
            shown = (
                form
                for form in _FORMS
                for roles in trials
                if self._shows(_trial(roles, role, dict.fromkeys(roles, form) | forms), _MARKS)
            )
            forms[role] = next(shown, forms.get("user", _FORMS[0]))
        return forms

    @functools.cached_property
    def _content_of_a_call(self) -> Any:
        """Some templates fail on None, and others see a call only there."""
        empty, user = self._forms["assistant"]([""]), _trial(["user"], "", self._forms)
        for content in (empty, None):
            call = {"role": "assistant", "content": content, "tool_calls": [_CALL]}
            if self._shows([*user, call], _MARKS[:1]):
                return content
        return empty

    def _shows(self, messages: list[Any], marks: list[str]) -> bool:
        with contextlib.suppress(InvalidRequest):
            prompt = (_joined(self.program.run(messages, {}), 2**20) or "").lower()
            prints_the_list = "'type': 'text'" in prompt
            return all(mark in prompt for mark in marks) and not prints_the_list
        return False


def _trial(roles: list[str], marked: str, forms: Mapping[str, Form]) -> list[Any]:
    messages = [
        {"role": role, "content": forms[role](_MARKS if role == marked else ["a"])}
        for role in roles
    ]
    if roles[-1] == "tool":
        messages[-2]["tool_calls"] = [_CALL | {"function": {"name": "f", "arguments": {}}}]
        messages[-1]["tool_call_id"] = _CALL["id"]
    return messages


def _joined(pieces: Iterator[str], limit: int) -> str | None:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(piece)) > limit:
            return None
    return "".join(kept)
