"""Callers that use the gRPC port, and check every answer."""

import asyncio
from time import monotonic

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.soak.callers import DEADLINES_MS, PATIENT_MS, allowed_errors
from tests.tenants.teams import as_tenant

LATE_SECONDS = 1  # gRPC does not say when an answer arrived, and this loop may be slow to look


class Refused(Exception):
    """Holds the gateway's code and message."""


def _request(model, **parameters):
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, value in parameters.items():
        kind = "string_param" if isinstance(value, str) else "int64_param"
        setattr(request.parameters[name], kind, value)
    return request


def _output(response, name):
    return response.raw_output_contents[[each.name for each in response.outputs].index(name)]


async def grpc_tensor(stub, rng, options):
    x = rng.standard_normal(int(np.exp(rng.uniform(0, np.log(300_000)))), np.float32)
    model, x = ("capped", x) if rng.random() < 0.5 else ("batched", x[None])
    request = _request(model)
    request.inputs.add(name="X", datatype="FP32", shape=x.shape)
    request.raw_input_contents.append(x.tobytes())
    return _output(await stub.ModelInfer(request, **options), "Y") == x.tobytes()


async def grpc_stream(stub, rng, options):
    """Three requests to a decoupled model, on one stream."""
    counts = {rng.bytes(8).hex(): int(rng.integers(1, 10)) for _ in range(3)}
    requests = [_request("counter", tag=tag, count=n, pause_ms=5) for tag, n in counts.items()]
    found, refusal = {tag: [] for tag in counts}, None
    async for message in stub.ModelStreamInfer(iter(requests), **options):
        response = message.infer_response
        if message.error_message:
            refusal = Refused(response.parameters["code"].string_param, message.error_message)
        else:
            number = int.from_bytes(_output(response, "N"), "little")
            found[_output(response, "TAG")[4:].decode()].append(number)
    if refusal:
        raise refusal
    return found == {tag: list(range(count)) for tag, count in counts.items()}


KINDS = [grpc_tensor, grpc_tensor, grpc_stream]


class GrpcCaller:
    def __init__(self, port, rng, faults, results):
        self._port, self._rng, self._faults, self._results = port, rng, faults, results

    def _channel(self):
        """With a connection of its own, so that the callers spread over the workers."""
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        # gRPC fails every call until it connects again, by default up to 1.2 s after a reset.
        options.append(("grpc.initial_reconnect_backoff_ms", 100))
        return grpc.aio.insecure_channel(f"127.0.0.1:{self._port}", options)

    async def run(self, until):
        while monotonic() < until:
            async with self._channel() as channel:
                for _ in range(20):
                    kind = KINDS[self._rng.integers(len(KINDS))]
                    await self._call(channel, kind, int(self._rng.choice(DEADLINES_MS)))
                    await asyncio.sleep(self._rng.exponential(0.05))

    async def check_recovery(self):
        for kind in KINDS * 4:
            async with self._channel() as channel:
                if (outcome := await self._call(channel, kind, PATIENT_MS)) != "ok":
                    self._results.violate("no recovery", f"{kind.__name__}: {outcome}")

    async def _call(self, channel, kind, deadline_ms):
        outcome = await self._outcome(channel, kind, deadline_ms)
        self._results.outcomes[kind.__name__][outcome] += 1
        return outcome

    async def _outcome(self, channel, kind, deadline_ms):
        violate, began, streams = self._results.violate, monotonic(), kind is grpc_stream
        label = f"{kind.__name__}, {deadline_ms} ms"
        metadata = [("authorization", as_tenant("search")["Authorization"])]
        metadata += [("x-timeout-ms", str(deadline_ms))]
        timeout = deadline_ms / 1000 * (11 if streams else 1) + LATE_SECONDS
        options = {"metadata": metadata, "timeout": timeout}
        connected = channel.get_state() is grpc.ChannelConnectivity.READY
        try:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            return "ok" if await kind(stub, self._rng, options) else violate("wrong answer", label)
        except Refused as refusal:
            code, message = refusal.args
        except grpc.aio.AioRpcError as error:
            code, message = error.trailing_metadata().get("code"), error.details()
            if not code:
                killed = self._faults.worker_killed_at > began - LATE_SECONDS
                if killed and error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                    return "worker killed"
                if not connected and began < self._faults.out_of_files_until:
                    return "not accepted"
                return violate("no answer", f"{label}: {error.code().name} {message}")
        if code in allowed_errors(streams, deadline_ms, self._faults, began):
            return code
        return violate(f"{code} without cause", f"{label}: {message}")
