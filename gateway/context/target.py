"""The model that a request names, and the one that it goes to."""

from collections.abc import Callable


class Target:
    asked = "", ""  # the name and the version
    name = ""  # becomes a metric label, so it is only ever a name that Triton has
    version = ""  # empty for the latest
    found_version = ""  # the one that this meant when it was resolved
    tried: tuple[tuple[str, str], ...] = ()  # those that could not take it
    on_release: Callable[[], None] | None = None  # set while it keeps a model loaded

    def release(self) -> None:
        if self.on_release:
            self.on_release()
            self.on_release = None
