"""`triton-gateway doctor`: starts one worker's parts, and reports what they find."""

import asyncio
import contextlib
import http.client
import logging
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from gateway.config.live import LiveSettings
from gateway.config.settings import MetricsSettings, Settings
from gateway.config.sources import SettingsSource
from gateway.config.variables import ambiguous_variables, misspelt_names
from gateway.doctor.batching import examine_batching
from gateway.doctor.login import examine_login
from gateway.doctor.probe_text import probe_to_paste
from gateway.doctor.report import Finding, Result, print_findings
from gateway.doctor.rollout import (
    examine_aliases,
    examine_control,
    examine_loading,
    examine_rollouts,
)
from gateway.doctor.rows import examine_rows
from gateway.doctor.store import examine_store
from gateway.doctor.text import examine_text
from gateway.errors import GatewayError, SetupError, nearest
from gateway.health import explain
from gateway.health.probes import ProbeStatus
from gateway.health.snapshot import ReplicaHealth
from gateway.health.state import Cause, ModelHealth, State
from gateway.runtime.link import Link
from gateway.runtime.rendezvous import private_name
from gateway.runtime.setup import Setup, first_board
from gateway.server.preflight import check_files
from gateway.supervisor.supervisor import Supervisor
from gateway.telemetry.logs import log
from gateway.tenants.keys import ApiKeys
from gateway.triton import messages
from gateway.triton.failures import RESTRICTION
from gateway.triton.replica import Replica
from gateway.worker import Worker, run_worker

_OLDEST_TRITON = (2, 50)  # older ones can crash when a region in use is unregistered
_PROBE_TIMEOUT = 15.0
_IDLE_WAIT = 5.0


def run_doctor(
    flags: Mapping[str, object],
    config: str | None,
    repository: str | None,
    extra: Sequence[str],
    strict: bool,
) -> int:
    log.addHandler(logging.NullHandler())
    findings = []
    try:
        settings, warnings = (source := SettingsSource(flags, config)).load()
        about_files = check_files(settings)
        findings.append(
            Finding("config", Result.PASSED, "valid" if source.path else "valid, with no file")
        )
        findings += [
            Finding("config", Result.NOTE, text, "rename or unset it") for text in warnings
        ]
        findings += [Finding("config", Result.NOTE, text, "edit that file") for text in about_files]
        findings += examine_text(settings)
        findings += examine_login(settings)
        with contextlib.ExitStack() as stack:
            if repository is not None:
                supervisor = Supervisor(repository, extra, LiveSettings(settings))
                stack.callback(supervisor.stop, 0)
                while not supervisor.listening:
                    supervisor.supervise("", False)
                    time.sleep(0.05)
                settings = settings.model_copy(update={"triton": [supervisor.address]})
            settings = settings.model_copy(update={"metrics": MetricsSettings()})
            link = Link(private_name(), first_board(Setup(looks_only=True), settings))
            stack.callback(link.end_child, 0)
            findings += asyncio.run(_examine(settings, link, repository))
    except SetupError as error:
        check = "Triton" if findings else "config"
        findings.append(
            Finding(check, Result.FAILED, str(error), "correct that, and run doctor again")
        )
    print_findings(findings)
    failing = (Result.FAILED, Result.UNVERIFIED) if strict else (Result.FAILED,)
    return int(any(finding.result in failing for finding in findings))


async def _examine(settings: Settings, link: Link, repository: str | None) -> list[Finding]:
    live = LiveSettings(settings)
    async with run_worker(live, link, ApiKeys()) as worker:
        findings = [
            Finding(name, Result.FAILED, why, "check the host name")
            for name, why in worker.cluster.unresolved.items()
        ]
        findings += await examine_store(settings.store)
        await worker.health.probe_now("", _PROBE_TIMEOUT)
        await _wait_for_undecided_models(worker)
        settings = live.current  # with the variables fitted to Triton's models
        for replica in list(worker.cluster.replicas.values()):
            findings += [finding async for finding in _examine_replica(worker, replica, settings)]
        if worker.cluster.live():
            findings += _examine_merging(worker, settings)
            known = map(worker.cluster.known, sorted(worker.cluster.names()))
            findings += examine_batching(filter(None, known))
            findings += [each async for each in examine_rows(worker, settings, repository)]
            loadable = set(await worker.resolver.loadable(settings))
            findings += examine_loading(settings, loadable)
            findings += examine_aliases(settings, worker.cluster, loadable)
            findings += examine_rollouts(settings, worker.cluster, loadable)
            names = worker.cluster.names().union(loadable, settings.aliases)
            findings += _examine_names(settings, names)
        return findings


async def _wait_for_undecided_models(worker: Worker) -> None:
    def waiting() -> bool:
        """A probe is still to come, or has failed too few times to decide anything."""
        models = [health for health in worker.health.snapshot.all_models() if health.ready]
        # A replica that refuses what another accepts is about to be probed with that again.
        passing = {(each.name, each.version) for each in models if each.probes.sample}
        return any(
            health.probes.status == ProbeStatus.UNTRIED
            or health.probes.failures
            or (health.cause == Cause.REFUSES and (health.name, health.version) in passing)
            or (health.cause == Cause.STEP and not health.evidence.answers and bool(passing))
            for health in models
        )

    give_up_at = time.monotonic() + _IDLE_WAIT
    while waiting() and time.monotonic() < give_up_at:
        await asyncio.sleep(0.1)


async def _examine_replica(
    worker: Worker, replica: Replica, settings: Settings
) -> AsyncIterator[Finding]:
    address = replica.address
    if not replica.up:
        yield await _down_finding(address, replica.problem)
        return
    index = []
    try:
        yield _version_finding(address, (await replica.ask_json("ServerMetadata"))["version"])
    except GatewayError as error:
        yield _call_finding(address, "metadata", error)
    try:
        index = (await replica.ask_json("RepositoryIndex"))["models"]
    except GatewayError as error:
        yield _call_finding(address, "index", error)

    health = worker.health.snapshot.replicas.get(address, ReplicaHealth())
    models = health.newest()
    for each in sorted(health.models.values(), key=lambda each: each.name):
        finding = _model_finding(each, newest=models[each.name] is each)
        model = replica.model(each.name, each.version)
        if model and each.cause in (Cause.UNKNOWN_INTEGERS, Cause.STICKY_FAULT):
            restart = "restart Triton; " * each.down
            finding = finding._replace(fix=restart + probe_to_paste(model))
        yield finding
    for entry in index:
        if entry["name"] not in models and entry["reason"] not in messages.NO_LOAD_FAILURE:
            found = f"failed to load: {entry['reason']}"
            yield Finding(
                f"model {entry['name']}", Result.FAILED, found, "fix it, and load it again"
            )
    for name in sorted(replica.ambiguous):
        found = "several repositories hold this name, so only their ensembles can call it"
        yield Finding(f"model {name}", Result.NOTE, found, "rename it, if callers need it")
    for finding in await examine_control(replica, settings):
        yield finding
    if not (models or settings.loading.on_demand):
        yield Finding(
            "models", Result.FAILED, "none is loaded", "check Triton's --model-repository"
        )

    mode = settings.shm.mode
    if mode == "off":
        yield Finding("shared memory", Result.PASSED, "off")
    elif problem := await worker.shm.check(replica):
        found, _, fix = problem.partition("; ")
        yield Finding(
            "shared memory", Result.FAILED if mode == "required" else Result.NOTE, found, fix
        )
    else:
        yield Finding("shared memory", Result.PASSED, "Triton opens the gateway's regions")


async def _down_finding(address: str, problem: str) -> Finding:
    if problem.startswith(RESTRICTION):
        return Finding(address, Result.FAILED, *problem.split("; ", 1))
    if await asyncio.to_thread(_speaks_http, address):
        fix = "give Triton's gRPC port, which is usually 8001"
        return Finding(address, Result.FAILED, "this is an HTTP port, not a gRPC one", fix)
    fix = "start Triton, or check the address, the firewall and triton_tls"
    return Finding(address, Result.FAILED, problem, fix)


def _version_finding(address: str, version: str) -> Finding:
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if numbers < _OLDEST_TRITON:
        fix = "upgrade to 2.50, or set shm.mode: off"
        return Finding(address, Result.NOTE, f"Triton {version}", fix)
    return Finding(address, Result.PASSED, f"Triton {version}")


def _call_finding(address: str, what: str, error: GatewayError) -> Finding:
    """Inference works without these calls, so a restriction on them is only a note."""
    if error.message.startswith(RESTRICTION):
        cause, fix = error.message.split("; ", 1)
        return Finding(address, Result.NOTE, f"no {what}: {cause}", fix)
    return Finding(address, Result.FAILED, f"no {what}: {error.detail}", "check Triton's log")


def _model_finding(health: ModelHealth, newest: bool) -> Finding:
    check = f"model {health.name}" + ("" if newest else f" version {health.version}")
    found, probes = f"{health.state}: {explain.reason(health)}", health.probes
    if health.state == State.HEALTHY and probes.last_ok:
        return Finding(check, Result.PASSED, found)
    if health.state == State.UNVERIFIED:
        error = f" (its last error: {probes.error})" if probes.error else ""
        return Finding(check, Result.UNVERIFIED, found + error, explain.fix(health))
    if health.down or not probes.error:
        return Finding(check, Result.FAILED, found, explain.fix(health))
    fix = f"fix the model, or models.{health.name}.probe"
    return Finding(check, Result.FAILED, f"its probe fails: {probes.error}", fix)


def _examine_merging(worker: Worker, settings: Settings) -> Iterator[Finding]:
    for model in filter(None, map(worker.cluster.known, sorted(worker.cluster.names()))):
        check, why = f"merge {model.name}", worker.plans.of(model, settings).why_not_merged
        if why and settings.for_model(model.name).merge is True:
            yield Finding(check, Result.NOTE, f"not merged: {why}", "change that, or unset merge")
        else:
            yield Finding(check, Result.PASSED, f"not merged: {why}" if why else "merged")


def _examine_names(settings: Settings, loaded: set[str]) -> list[Finding]:
    required = settings.health.required_models
    misspelt = misspelt_names(settings, loaded)
    findings = [
        Finding("config", Result.NOTE, *text.rsplit("; ", 1))
        for text in (*ambiguous_variables(settings), *misspelt.values())
    ]
    listed = required if isinstance(required, list) else []
    missing = [(name, Result.FAILED) for name in listed if name not in loaded]
    absent = sorted(settings.models.keys() - loaded - misspelt.keys())
    missing += [(name, Result.NOTE) for name in absent]
    return findings + [
        Finding(f"model {name}", result, "named in the settings, but absent", nearest(name, loaded))
        for name, result in missing
    ]


def _speaks_http(address: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=2)) as connection:
        try:
            connection.request("GET", "/v2/health/live")
            connection.getresponse()
        except (OSError, http.client.HTTPException):
            return False
    return True
