"""The settings of aliases, and of loading models."""

from typing import Any

from gateway.config.types import Count, Millis, Section

Aliases = dict[str, Any]


class Loading(Section):
    on_demand: bool = False
    max_models: Count | None = None
    idle_ms: Millis | None = None


class LoadingOfModel(Section):
    keep_loaded: bool = False
