"""Tells the reasoning at the start of an answer from the rest. No I/O."""

_ENDS = {"<think>": "</think>", "[THINK]": "[/THINK]"}


class Reasoning:
    def __init__(self, prompt: str) -> None:
        """A template may end with the opening tag, so that the answer has only the closing one."""
        last = prompt[-64:].rstrip()
        self._end = next((end for start, end in _ENDS.items() if last.endswith(start)), None)
        self._decided = self._end is not None
        self._seen = ""  # what may be the start of a tag

    def split(self, text: str, last: bool) -> tuple[str, str]:
        """The part of the next text that is reasoning, and the part after it."""
        if not self._decided:
            text, self._seen = self._seen + text, ""
            start = text.lstrip()
            undecided = any(tag.startswith(start) for tag in _ENDS) and len(text) < 64
            if undecided and not last:
                self._seen = text
                return "", ""
            self._decided = True
            self._end = next((end for tag, end in _ENDS.items() if start.startswith(tag)), None)
        if not self._end:
            return "", text
        joined = self._seen + text
        if (found := joined.find(self._end)) < 0:
            self._seen = joined[-len(self._end) :]
            return text, ""
        cut, self._end = found + len(self._end) - len(self._seen), None
        return text[:cut], text[cut:]
