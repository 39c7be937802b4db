"""The settings that are in force now."""

from dataclasses import dataclass

from gateway.config.settings import Settings


@dataclass(slots=True)
class LiveSettings:
    """Long-lived objects keep this holder, and read `current` each time they need a setting.

    A request reads it once, on arrival. So one assignment to `current` changes the settings of a
    whole worker, and no request sees a mix of old and new.
    """

    current: Settings
