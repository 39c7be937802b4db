"""What one caller may learn about the server and its models, whichever protocol it speaks."""

import glob
from dataclasses import dataclass, replace
from typing import Any

from gateway.config.settings import Settings
from gateway.config.tenants import TenantSettings
from gateway.errors import Forbidden, Unavailable
from gateway.health import explain
from gateway.loading.parameters import check_parameters
from gateway.loading.published import ADMIN_LOAD, ADMIN_UNLOAD
from gateway.routing.aliases import Choice
from gateway.tenants.tenant import Tenant
from gateway.tensors.model import Model, TensorSpec
from gateway.triton.restrictions import LISTING, SIGNATURE, Access, Protocol
from gateway.worker import Worker

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "generate",
    "model_configuration",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
)
_FOR_ADMINS = ("model_repository", "model_repository(unload_dependents)")


@dataclass(frozen=True, slots=True)
class Directory:
    """Methods that return Any give Triton's own gRPC message. An empty version is the latest."""

    worker: Worker
    settings: Settings
    tenant: Tenant
    access: Access

    def for_reports(self) -> "Directory":
        """For the status and health pages. Its tenant has only the names that it could list."""
        allows = self.access.allows
        # An error's text can quote another caller's input, a config, or the repository's index.
        if all(map(allows, (Protocol.INFERENCE, Protocol.CONFIG, Protocol.REPOSITORY))):
            return self
        own = self.settings.tenants.get(self.tenant.name, TenantSettings())
        if not allows(Protocol.REPOSITORY):
            loaded = self.worker.cluster.names().union(self.settings.aliases)
            names = filter(self.tenant.may_use, loaded if allows(*LISTING) else ())
            own = own.model_copy(update={"models": list(map(glob.escape, names))})
        return replace(self, tenant=Tenant(self.tenant.name, own))

    def as_shown(self, model: Model) -> Model:
        """Without what only its config tells, if Triton would refuse the caller that."""
        if self.access.allows(Protocol.CONFIG):
            return model

        def as_metadata(specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
            shown = specs.values() if self.access.allows(*SIGNATURE) else ()
            return {s.name: TensorSpec(s.name, s.datatype, s.shape) for s in shown}

        return Model(
            model.name, model.version, as_metadata(model.inputs), as_metadata(model.outputs)
        )

    def models(self) -> dict[str, Model]:
        """Each name that the caller may send requests to, in order, with the model behind it."""
        cluster, resolver = self.worker.cluster, self.worker.resolver
        cluster.any_live()
        self.access.require(*LISTING)
        names = sorted(filter(self.tenant.may_use, cluster.names().union(self.settings.aliases)))
        found = {name: resolver.known(resolver.usual(self.settings, name)) for name in names}
        return {name: model for name, model in found.items() if model}

    async def unloaded(self) -> list[str]:
        """The other names that the caller may send requests to. Such a request causes a load."""
        if not self.access.allows(Protocol.REPOSITORY):
            return []
        resolver, settings = self.worker.resolver, self.settings
        names = {*await resolver.loadable(settings), *settings.aliases}
        return [
            name
            for name in sorted(filter(self.tenant.may_use, names))
            if resolver.is_cold(settings, resolver.usual(settings, name))
        ]

    async def find(self, name: str, version: str = "") -> Model:
        """Loads it on demand. For an alias, it is the heaviest of the targets that serve."""
        self.access.require(*Protocol)  # each tells at least whether a model exists
        if cold := await self.cold(name, version):
            await self.worker.resolver.load_to_describe(self.settings, cold)
        return await self._loaded(name, version)

    async def cold(self, name: str, version: str = "") -> str:
        """The model that a request for this name would load, if any."""
        resolver = self.worker.resolver
        choice = resolver.usual(self.settings, name, version)
        if self.settings.loading.on_demand and not resolver.known(Choice(choice.model)):
            self.access.require(Protocol.REPOSITORY)
        needed = self.tenant.may_use(name) and await resolver.needs_load(self.settings, choice)
        return choice.model if needed else ""

    async def _loaded(self, name: str, version: str) -> Model:
        resolver = self.worker.resolver
        choice = resolver.usual(self.settings, name, version)
        visible = self.access.visible(name, self.tenant.may_use, self.settings)
        return await resolver.find(self.settings, visible, name, choice)

    async def require_ready(self, name: str, version: str) -> None:
        """Raises if this version of the model is hung or has failed on every replica.

        One that a request would load is ready, unless its load has just failed.
        """
        self.access.require(Protocol.HEALTH)
        if cold := await self.cold(name, version):
            if failure := self.worker.resolver.on_demand.failure(cold):
                raise failure
            return
        model = await self._loaded(name, version)
        health = self.worker.health.snapshot.best(model.name, model.version)
        if health and health.down:
            why = explain.reason(health, self.for_reports().tenant.sees_errors)
            raise Unavailable(f'model "{model.name}" is {health.state}: {why}')

    async def server_metadata(self) -> Any:
        """Triton's name and version, and the extensions that work through the gateway."""
        self.access.require(Protocol.METADATA)
        server = await self.worker.cluster.any_live().ask_for_caller("ServerMetadata")
        offered = {*server.extensions, "generate"}
        ours = (*_EXTENSIONS, *(_FOR_ADMINS if self.tenant.admin else ()))
        server.extensions[:] = [name for name in ours if name in offered]
        return server

    async def metadata(self, name: str, version: str) -> Any:
        """An alias keeps its own name, as clients send their requests to the name in here."""
        self.access.require(Protocol.METADATA)
        metadata = await self._ask("ModelMetadata", name, version)
        if name in self.settings.aliases:
            if not version:
                metadata.versions[:] = self.worker.cluster.versions(metadata.name)
            metadata.name = name
        return metadata

    async def config(self, name: str, version: str) -> Any:
        self.access.require(Protocol.CONFIG)
        return await self._ask("ModelConfig", name, version)

    async def statistics(self, name: str = "", version: str = "") -> Any:
        """Those of one replica. With no name, for all models."""
        self.access.require(Protocol.STATISTICS)
        if name:
            return await self._ask("ModelStatistics", name, version)
        return await self.worker.cluster.any_live().all_statistics(self.tenant.may_use)

    async def index(self, ready: bool) -> Any:
        """The models in one replica's repository, and the aliases that lead to a loaded model."""
        self.access.require(Protocol.REPOSITORY)
        index = await self.worker.cluster.any_live().ask_for_caller("RepositoryIndex", ready=ready)
        index = type(index)(models=[m for m in index.models if self.tenant.may_use(m.name)])
        aliases = self.settings.aliases.keys() - {each.name for each in index.models}
        for name, model in self.models().items() if aliases else ():
            if name in aliases:
                index.models.add(name=name, version=model.version, state="READY")
        return index

    async def load(self, name: str, parameters: dict[str, Any]) -> dict[str, Any]:
        """Loads the model on every replica, and returns what happened on each."""
        self.require_admin()
        check_parameters(parameters)
        return await self.worker.link.ask(ADMIN_LOAD, self.tenant, name, parameters)

    async def unload(self, name: str, parameters: dict[str, Any]) -> dict[str, Any]:
        self.require_admin()
        check_parameters(parameters, "unload_dependents")
        return await self.worker.link.ask(ADMIN_UNLOAD, self.tenant, name, parameters)

    def require_admin(self) -> None:
        if not self.tenant.admin:
            raise Forbidden(
                "only an admin may load or unload a model; use the key of a tenant that has "
                "admin: true"
            )

    async def _ask(self, method: str, name: str, version: str) -> Any:
        find = self._loaded if method == "ModelStatistics" else self.find
        model = await find(name, version)
        replica = self.worker.cluster.holders(model.name, model.version)[0]
        # Without a version, Triton gives the config of the newest, and the statistics of all.
        pinned = name in self.settings.aliases and method != "ModelStatistics"
        named = model.version if version or pinned else ""
        return await replica.ask_for_caller(method, name=model.name, version=named)
