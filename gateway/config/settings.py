"""Every setting, with its default. docs/configuration.md explains them."""

import functools
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gateway.config.auth import Auth
from gateway.config.capture import Capture, Share
from gateway.config.rollout import Aliases, Loading, LoadingOfModel, Rollouts, check_rollouts
from gateway.config.store import RedisUrl, StorePlace
from gateway.config.tenants import DEFAULT_TENANT, TenantName, TenantSettings
from gateway.config.text import TextOfModel
from gateway.config.types import (
    Count,
    File,
    Millis,
    MillisOrZero,
    Names,
    Number,
    Port,
    Section,
    Size,
    Word,
    as_list,
    as_word,
)
from gateway.config.upstream import Address, ForwardedHeader, Metadata

MIB = 2**20
MAX_INFLIGHT = 4096
SECRETS = "triton_metadata"  # its values are text, whatever they look like, and are never shown
NO_SETTING = "from_variables"  # the one field that no user sets


def _switch(value: object) -> object:
    if isinstance(value, bool) or (value := as_word(value)) == "auto":
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("expected auto, true or false") from None


def _octal(value: object) -> object:
    try:
        return int(value, 8) if isinstance(value, str) else value
    except ValueError:
        return 0  # which is refused, with the choices


def _file_mode(mode: int) -> int:
    if mode not in (0o600, 0o660, 0o666):
        raise ValueError('expected "0600", "0660" or "0666"')
    return mode


class Probe(Section):
    inputs: dict[str, Any] = {}
    parameters: dict[str, bool | int | float | str] = {}
    outputs: dict[str, Any] = {}
    tolerance: Annotated[float, Number, Field(ge=0)] = 1e-5


class ModelSettings(LoadingOfModel, TextOfModel):
    timeout_ms: Millis | None = None
    max_queue_ms: Millis | None = None
    max_inflight: Annotated[int, Number, Field(gt=0, le=MAX_INFLIGHT)] | None = None
    hung_after_ms: Millis | None = None
    retry: bool = True
    cancel: bool = True
    merge: Annotated[bool | Literal["auto"], BeforeValidator(_switch)] = "auto"
    split: bool | None = None
    forward_headers: bool = True
    capture: Share = 0.0
    probe: Annotated[Probe | Literal["auto", "off"], Word] = "auto"


class Variable(BaseModel):
    name: str
    path: list[str]  # as its name spells it
    value: Any


class ModelVariables(BaseModel):
    """What variables.py needs to work out `models` again, when Triton's models change."""

    variables: list[Variable]
    in_file: dict[str, Any]  # the file's names that they fit, each with its entry or None
    fits: dict[str, list[str]]  # the names that each spelling fits


class Limits(Section):
    max_body_bytes: Size = 128 * MIB
    max_json_values: Count = 1_000_000
    max_parts: Count = 64
    max_collected_bytes: Size = 128 * MIB
    max_queued_requests: Count = 4096
    max_queued_bytes: Size = 512 * MIB
    upload_timeout_ms: Millis = 10_000
    download_timeout_ms: Millis = 60_000
    idle_timeout_ms: Millis = 75_000


class Shm(Section):
    mode: Annotated[Literal["auto", "off", "required"], Word] = "auto"
    min_bytes: Size = 128 * 1024
    max_bytes: Size = 1024 * MIB
    file_mode: Annotated[int, BeforeValidator(_octal), AfterValidator(_file_mode)] = 0o600


class Health(Section):
    required_models: Annotated[Literal["all", "any"] | list[str], NoDecode] = "all"
    probe_interval_ms: Millis = 2_000
    max_probes_per_second: Annotated[float, Number, Field(gt=0, le=10_000)] | None = None
    hung_after_ms: Millis | None = None
    restart_after_ms: Millis = 15_000

    @field_validator("required_models", mode="before")
    @classmethod
    def _word_or_names(cls, value: object) -> object:
        return as_word(value) if as_word(value) in ("all", "any") else as_list(value)


class Shutdown(Section):
    delay_ms: MillisOrZero = 0
    timeout_ms: Millis = 25_000


class Tls(Section):
    cert_file: File | None = None
    key_file: File | None = None

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("set both cert_file and key_file")
        return self


class TritonTls(Tls):
    enabled: bool = False
    ca_file: File | None = None
    server_name: str | None = None

    @property
    def in_use(self) -> bool:
        return bool(self.enabled or self.ca_file or self.cert_file or self.server_name)


class Cors(Section):
    origins: Names = []


class MetricsSettings(Section):
    port: Port | None = None


class Log(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], Word] = "info"
    format: Annotated[Literal["auto", "json", "text"], Word] = "auto"
    every_request: bool = False


class Settings(Section):
    host: str = "127.0.0.1"
    port: Port = 8080
    grpc_port: Port | None = None
    workers: Annotated[int, Number, Field(gt=0, le=128)] = 1
    triton: Annotated[list[Address], NoDecode, BeforeValidator(as_list)] = Field(
        ["localhost:8001"], min_length=1
    )
    triton_metadata: Metadata = Field({}, repr=False)
    forward_headers: Annotated[list[ForwardedHeader], NoDecode, BeforeValidator(as_list)] = Field(
        [], max_length=64
    )
    channels: Annotated[int, Number, Field(gt=0, le=64)] = 2
    scale_to_zero: bool = False
    timeout_ms: Millis = 60_000
    max_timeout_ms: Millis = 3_600_000
    max_queue_ms: Millis | None = None
    heartbeat_ms: Millis = 5_000
    models: dict[str, ModelSettings] = {}
    from_variables: SkipJsonSchema[ModelVariables | None] = None
    aliases: Aliases = {}
    loading: Loading = Loading()
    limits: Limits = Limits()
    shm: Shm = Shm()
    capture: Capture = Field(Capture(), validate_default=True)
    health: Health = Health()
    shutdown: Shutdown = Shutdown()
    auth: Auth = Auth()
    tenants: dict[TenantName, TenantSettings] = Field({}, max_length=10_000)
    store: StorePlace | None = Field(None, repr=False)
    rate_limit_store: RedisUrl | None = Field(None, repr=False)
    rollouts: Rollouts = {}
    tls: Tls = Tls()
    triton_tls: TritonTls = TritonTls()
    cors: Cors = Cors()
    metrics: MetricsSettings = MetricsSettings()
    log: Log = Log()

    @field_validator("grpc_port")
    @classmethod
    def _not_the_http_port(cls, port: int | None, info: ValidationInfo) -> int | None:
        if port and port == info.data.get("port"):
            raise ValueError("grpc_port must differ from port")
        return port

    @field_validator("tenants")
    @classmethod
    def _each_has_keys(
        cls, tenants: dict[str, TenantSettings], info: ValidationInfo
    ) -> dict[str, TenantSettings]:
        auth = info.data.get("auth", Auth())
        for name, tenant in tenants.items():
            if tenant.claims and not auth.oidc:
                raise ValueError(f"{name} has claims, but no token is checked; set auth.oidc")
            if name != DEFAULT_TENANT and not (tenant.keys_file or tenant.claims):
                raise ValueError(f"{name} has no keys; set tenants.{name}.keys_file, or its claims")
            if tenant.admin and not (tenant.keys_file or auth.api_keys_file or auth.oidc):
                raise ValueError(
                    f"with no keys, {name} as an admin would be everyone; set auth.api_keys_file"
                )
        return tenants

    @field_validator("capture")
    @classmethod
    def _has_a_folder(cls, capture: Capture, info: ValidationInfo) -> Capture:
        for name, model in info.data.get("models", {}).items():
            if model.capture and not capture.dir:
                raise ValueError(f"models.{name}.capture needs a folder; set capture.dir")
        return capture

    @field_validator("rollouts")
    @classmethod
    def _can_roll_out(cls, rollouts: Rollouts, info: ValidationInfo) -> Rollouts:
        check_rollouts(rollouts, info.data.get("aliases", {}), bool(info.data.get("store")))
        return rollouts

    @field_validator("metrics")
    @classmethod
    def _a_port_of_its_own(cls, metrics: MetricsSettings, info: ValidationInfo) -> MetricsSettings:
        if metrics.port and metrics.port == info.data.get("port"):
            raise ValueError("metrics.port must differ from port; leave it unset to share that")
        if metrics.port and metrics.port == info.data.get("grpc_port"):
            raise ValueError("metrics.port must differ from grpc_port")
        return metrics

    @property
    def keys_files(self) -> list[tuple[str, str, Path]]:
        """Each keys file, after the name of its setting and of its tenant."""
        files = [("auth.api_keys_file", DEFAULT_TENANT, self.auth.api_keys_file)]
        files += [(f"tenants.{n}.keys_file", n, each.keys_file) for n, each in self.tenants.items()]
        return [(setting, tenant, path) for setting, tenant, path in files if path]

    @property
    def needs_keys(self) -> bool:
        """Or tokens."""
        shared = self.auth.api_keys_file or self.auth.oidc
        return bool(shared) or any(t.keys_file for t in self.tenants.values())

    @property
    def needs_model_control(self) -> bool:
        return self.loading.on_demand or any(each.admin for each in self.tenants.values())

    @property
    def rates_url(self) -> str | None:
        return self.rate_limit_store or (self.store if isinstance(self.store, str) else None)

    def allows_retry(self, names: list[str]) -> bool:
        """`names` are a model's own and those of its steps, which all run again with it."""
        return all(self.for_model(n).retry and n not in self._reached_once for n in names)

    @functools.cached_property
    def _reached_once(self) -> set[str]:
        """Where the aliases and rollouts that have `retry: false` lead."""
        below = {name: [each.model for each in targets] for name, targets in self.aliases.items()}
        below |= {name: [each.from_.model, each.to.model] for name, each in self.rollouts.items()}
        found, todo = set[str](), [name for name in below if not self.for_model(name).retry]
        while todo:
            if (name := todo.pop()) not in found:
                found.add(name)
                todo += below.get(name, ())
        return found

    def __copy__(self) -> Self:
        """`model_copy` goes on to change the copy."""
        copied = super().__copy__()
        vars(copied).pop("_reached_once", None)
        return copied

    def for_model(self, name: str) -> ModelSettings:
        found = self.models.get(name)
        if not found and (given := self.from_variables):
            # A variable that fits no model yet is for the one that Triton is about to list.
            spelling = variable_spelling(name)
            found = self.models.get(spelling) if given.fits.get(spelling) == [] else None
        return found or _MODEL_DEFAULTS


class SettingsFromEnvironment(BaseSettings, Settings):
    """The same fields, in the form that pydantic-settings reads variables for."""

    model_config = SettingsConfigDict(
        env_prefix="GATEWAY_", env_nested_delimiter="__", env_ignore_empty=True
    )


def variable_spelling(model: str) -> str:
    """A model's name as an environment variable spells it: `My-Model` becomes `my_model`."""
    return model.lower().replace("-", "_").replace(".", "_")


_MODEL_DEFAULTS = ModelSettings()
