"""`triton-gateway doctor`: starts one worker's parts, and reports what they find."""

import asyncio
import contextlib
import http.client
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence

from gateway.config.live import LiveSettings
from gateway.config.settings import MetricsSettings, Settings, variable_spelling
from gateway.config.sources import load_settings
from gateway.doctor.report import Finding, print_findings
from gateway.errors import GatewayError, SetupError, nearest
from gateway.health.snapshot import ReplicaHealth
from gateway.health.state import ModelHealth, ProbeStatus, State
from gateway.runtime.state_dir import private_name
from gateway.server.preflight import check_files
from gateway.supervisor.supervisor import Supervisor
from gateway.telemetry.logs import log
from gateway.tenants.keys import ApiKeys
from gateway.triton import messages
from gateway.triton.replica import Replica
from gateway.worker import Worker, run_worker

_OLDEST_TRITON = (2, 50)  # older ones can crash when a region in use is unregistered
_PROBE_TIMEOUT = 15.0
_IDLE_WAIT = 5.0


def run_doctor(
    flags: Mapping[str, object], config: str | None, repository: str | None, extra: Sequence[str]
) -> int:
    log.addHandler(logging.NullHandler())
    findings = []
    try:
        settings, warnings = load_settings(flags, config)
        check_files(settings)
        findings.append(Finding("config", "ok", "valid"))
        findings += [Finding("config", "note", text, "rename or unset it") for text in warnings]
        with contextlib.ExitStack() as stack:
            if repository is not None:
                supervisor = Supervisor(repository, extra)
                stack.callback(supervisor.stop, 0)
                while not supervisor.listening:
                    supervisor.supervise("", False)
                    time.sleep(0.05)
                settings = settings.model_copy(update={"triton": [supervisor.address]})
            findings += asyncio.run(_examine(settings))
    except SetupError as error:
        check = "Triton" if findings else "config"
        findings.append(Finding(check, "FAULT", str(error), "fix that, and run doctor again"))
    print_findings(findings)
    return int(any(finding.result == "FAULT" for finding in findings))


async def _examine(settings: Settings) -> list[Finding]:
    settings = settings.model_copy(update={"metrics": MetricsSettings()})
    async with run_worker(LiveSettings(settings), private_name(), ApiKeys()) as worker:
        findings = [
            Finding(name, "FAULT", why, "check the host name")
            for name, why in worker.cluster.unresolved.items()
        ]
        await worker.health.probe_now("", _PROBE_TIMEOUT)
        await _let_busy_models_be_probed(worker)
        for replica in list(worker.cluster.replicas.values()):
            findings += [finding async for finding in _examine_replica(worker, replica, settings)]
        if worker.cluster.live():
            findings += _examine_names(settings, worker.cluster.names())
        return findings


async def _let_busy_models_be_probed(worker: Worker) -> None:
    def waiting() -> bool:
        replicas = worker.health.snapshot.replicas.values()
        models = [health for replica in replicas for health in replica.models.values()]
        return any(health.ready and health.probe_status == ProbeStatus.UNTRIED for health in models)

    give_up_at = time.monotonic() + _IDLE_WAIT
    while waiting() and time.monotonic() < give_up_at:
        await asyncio.sleep(0.1)


async def _examine_replica(
    worker: Worker, replica: Replica, settings: Settings
) -> AsyncIterator[Finding]:
    address = replica.address
    try:
        version = (await replica.ask_json("ServerMetadata"))["version"]
        index = (await replica.ask_json("RepositoryIndex"))["models"]
    except GatewayError as error:
        if await asyncio.to_thread(_speaks_http, address):
            fix = "give Triton's gRPC port, which is usually 8001"
            yield Finding(address, "FAULT", "this is an HTTP port, not a gRPC one", fix)
        else:
            fix = "start Triton, or check the address, the firewall and triton_tls"
            yield Finding(address, "FAULT", replica.problem or error.detail, fix)
        return
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if numbers < _OLDEST_TRITON:
        yield Finding(address, "note", f"Triton {version}", "upgrade to 2.50, or set shm.mode: off")
    else:
        yield Finding(address, "ok", f"Triton {version}")

    models = worker.health.snapshot.replicas.get(address, ReplicaHealth()).models
    for name, health in models.items():
        yield _model_finding(name, health)
    for entry in index:
        if entry["name"] not in models and entry["reason"] not in messages.NO_LOAD_FAILURE:
            found = f"failed to load: {entry['reason']}"
            yield Finding(f"model {entry['name']}", "FAULT", found, "fix it, and load it again")
    if not models:
        yield Finding("models", "FAULT", "none is loaded", "check Triton's --model-repository")

    mode = settings.shm.mode
    if mode == "off":
        yield Finding("shared memory", "ok", "off")
    elif problem := await worker.shm.check(replica):
        found, _, fix = problem.partition("; ")
        yield Finding("shared memory", "FAULT" if mode == "required" else "note", found, fix)
    else:
        yield Finding("shared memory", "ok", "Triton opens the gateway's regions")


def _model_finding(name: str, health: ModelHealth) -> Finding:
    check, found = f"model {name}", f"{health.state}: {health.reason}"
    if health.probe_status == ProbeStatus.REFUSED and health.ready:
        found = f"unverified: it refuses the generated probe ({health.last_error})"
        return Finding(check, "note", found, f"give it real input in models.{name}.probe")
    if health.probe_status == ProbeStatus.UNTRIED and health.ready:
        found = "it completes other clients' requests, and was too busy to probe safely"
        return Finding(check, "note", found, f"set models.{name}.probe, which is always sent")
    if health.ready and health.last_probe_ok:
        return Finding(check, "ok", found)
    if health.state == State.HUNG or health.process_gone or not health.last_error:
        fix = f"restart Triton; if the model is only slow, set models.{name}.hung_after_ms"
        return Finding(check, "FAULT", found, fix)
    found = f"its probe fails: {health.last_error}"
    return Finding(check, "FAULT", found, f"fix the model, or models.{name}.probe")


def _examine_names(settings: Settings, loaded: set[str]) -> list[Finding]:
    required = settings.health.required_models
    spellings = loaded | set(map(variable_spelling, loaded))
    listed = required if isinstance(required, list) else []
    missing = [(name, "FAULT") for name in listed if name not in loaded]
    missing += [(name, "note") for name in settings.models if name not in spellings]
    return [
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
