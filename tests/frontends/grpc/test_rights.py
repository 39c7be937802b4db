"""What each kind of caller gets from each method. A method that is not in the table fails."""

import grpc
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from tritonclient.grpc import service_pb2 as pb

from tests.support import repository as models
from tests.support.grpc_calls import (
    HEALTH_CHECK,
    SERVICE,
    GrpcGateway,
    Port,
    details,
    fails,
    floats,
    output,
)
from tests.support.servers import Triton, wait_for
from tests.tenants.tokens import AUDIENCE, ISSUER, Signer, key_set

pytestmark = pytest.mark.slow

KEYS = {name: f"{name}-key-0123456789abcdef" for name in ("other", "user", "admin", "slow", "gone")}
CALLERS = ("nobody", "wrong", "other", "user", "admin")
OK, NO_KEY, DENIED, HIDDEN = "OK", "UNAUTHENTICATED", "PERMISSION_DENIED", "NOT_FOUND"

ANYONE = (OK,) * 5
ANY_KEY = (NO_KEY, NO_KEY, OK, OK, OK)
ITS_USERS = (NO_KEY, NO_KEY, HIDDEN, OK, OK)
ADMINS = (NO_KEY, NO_KEY, DENIED, DENIED, OK)
NO_ONE = (NO_KEY, NO_KEY, DENIED, DENIED, DENIED)
LIST = reflection_pb2.ServerReflectionRequest(list_services="")
RIGHTS = {
    f"{SERVICE}/{method}": row
    for method, row in {
        "ServerLive": (ANYONE, None),
        "ServerReady": (ANYONE, None),
        "ServerMetadata": (ANY_KEY, None),
        "RepositoryIndex": (ANY_KEY, None),
        "ModelReady": (ANY_KEY, pb.ModelReadyRequest(name="private")),
        "ModelMetadata": (ITS_USERS, pb.ModelMetadataRequest(name="private")),
        "ModelConfig": (ITS_USERS, pb.ModelConfigRequest(name="private")),
        "ModelStatistics": (ITS_USERS, pb.ModelStatisticsRequest(name="private")),
        "ModelInfer": (ITS_USERS, floats("private", [1])),
        "ModelStreamInfer": (ITS_USERS, floats("private", [1])),
        "RepositoryModelLoad": (ADMINS, pb.RepositoryModelLoadRequest(model_name="spare")),
        "RepositoryModelUnload": (ADMINS, pb.RepositoryModelUnloadRequest(model_name="spare")),
        "SystemSharedMemoryStatus": (NO_ONE, None),
        "SystemSharedMemoryRegister": (NO_ONE, None),
        "SystemSharedMemoryUnregister": (NO_ONE, None),
        "CudaSharedMemoryStatus": (NO_ONE, None),
        "CudaSharedMemoryRegister": (NO_ONE, None),
        "CudaSharedMemoryUnregister": (NO_ONE, None),
        "TraceSetting": (NO_ONE, None),
        "LogSettings": (NO_ONE, None),
    }.items()
} | {
    "/grpc.health.v1.Health/Check": (ANYONE, None),
    "/grpc.health.v1.Health/Watch": (ANYONE, None),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": (ANY_KEY, LIST),
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": (ANY_KEY, LIST),
}


SIGNER = Signer()
TOKENS = {name: SIGNER.token(sub=name) for name in ("other", "user", "admin", "homeless")}
TOKENS["wrong"] = Signer().token(sub="admin")


def key(caller):
    return [] if caller == "nobody" else [("authorization", f"Bearer {KEYS.get(caller, caller)}")]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rights")
    rights = {
        "other": {"models": ["public", "nickname"]},
        "user": {},
        "admin": {"admin": True},
        "slow": {"requests_per_second": 1},
        "gone": {},
    }
    for name, tenant in rights.items():
        (folder / name).write_text(KEYS[name])
        tenant["keys_file"] = str(folder / name)
        tenant["claims"] = {"sub": name}
    (folder / "jwks").write_bytes(key_set(SIGNER))
    oidc = {"issuer": ISSUER, "audience": AUDIENCE, "jwks_file": str(folder / "jwks")}
    sources = {name: models.puppet() for name in ("public", "private", "spare")}
    flags = ["--model-control-mode=explicit", "--load-model=public", "--load-model=private"]
    settings = {"tenants": rights, "aliases": {"nickname": "public"}, "auth": {"oidc": oidc}}
    with (
        Triton(folder / "triton", sources, *flags) as triton,
        GrpcGateway(folder / "gateway", triton, **settings) as gateway,
    ):
        yield gateway


@pytest.fixture
def port(guarded):
    with Port(guarded) as connection:
        yield connection


def test_the_table_has_every_method():
    services = [
        service
        for module in (pb, health_pb2, reflection_pb2)
        for service in module.DESCRIPTOR.services_by_name.values()
    ]
    assert {f"/{s.full_name}/{m.name}" for s in services for m in s.methods} <= RIGHTS.keys()


@pytest.mark.parametrize("path", RIGHTS)
def test_rights(port, path):
    expected, message = RIGHTS[path]

    def status(caller):
        data = message.SerializeToString() if message else b""
        call = port.channel.unary_stream(path)(data, metadata=key(caller), timeout=60)
        try:
            first = next(call)
        except grpc.RpcError as error:
            assert error.details() and dict(error.trailing_metadata())["code"]
            return error.code().name
        finally:
            call.cancel()
        if path.endswith("/ModelStreamInfer"):
            return details(pb.ModelStreamInferResponse.FromString(first)).get("status", OK)
        return OK

    assert tuple(map(status, CALLERS)) == expected
    assert tuple(status(TOKENS[caller]) for caller in CALLERS[1:]) == expected[1:]
    assert status(TOKENS["homeless"]) == (OK if expected == ANYONE else DENIED)


@pytest.mark.parametrize(
    ("path", "caller"),
    [
        (HEALTH_CHECK, "nobody"),
        (f"{SERVICE}/ModelInfer", "other"),
        (f"{SERVICE}/ModelReady", "other"),
    ],
)
def test_stalled_calls_do_not_hold_up_another_tenant_on_the_same_connection(port, path, caller):
    with port.stalled(path, 8, metadata=key(caller)):
        assert port.infer(floats("private", [1]), metadata=key("user"), timeout=5).outputs


def test_another_tenants_model_is_in_no_answer(port):
    def answers(caller):
        stub, metadata = port.stub, key(caller)
        return (
            stub.ModelReady(pb.ModelReadyRequest(name="private"), metadata=metadata).ready,
            "private" in str(stub.RepositoryIndex(pb.RepositoryIndexRequest(), metadata=metadata)),
            "private" in str(stub.ModelStatistics(pb.ModelStatisticsRequest(), metadata=metadata)),
            "private" in port.stream(floats("privat", [1]), metadata=metadata)[0].error_message,
        )

    assert answers("user") == (True,) * 4 and answers("other") == (False,) * 4


def test_an_alias_is_answered_under_the_name_that_ran_and_counted_for_its_tenant(guarded, port):
    reply = port.infer(floats("nickname", [3]), metadata=key("other"))
    assert (reply.model_name, reply.model_version, output(reply, "Y")) == ("public", "1", [3])
    wait_for(lambda: guarded.metric("tenant_requests_total", tenant="other", code="ok") == 1)


def test_past_its_rate_a_tenant_is_told_when_to_retry_and_a_channel_does_so_itself(guarded, port):
    with fails("RESOURCE_EXHAUSTED", "rate_limited") as trailers:
        for _ in range(50):
            port.infer(floats("public", [1]), metadata=key("slow"))
    assert int(trailers["retry-after"]) >= 1 and int(trailers["grpc-retry-pushback-ms"]) > 0
    items = port.stream(*[floats("public", [1], id=str(n)) for n in range(9)], metadata=key("slow"))
    assert [item.infer_response.id for item in items] == list("012345678")
    assert {"code": "rate_limited", "retry-after": "1"}.items() <= details(items[-1]).items()
    policy = """{"methodConfig": [{"name": [{}], "retryPolicy": {
        "maxAttempts": 3, "initialBackoff": "0.001s", "maxBackoff": "0.001s",
        "backoffMultiplier": 1, "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]}"""
    with Port(guarded, ("grpc.service_config", policy)) as patient:
        assert patient.infer(floats("public", [1]), metadata=key("slow")).outputs


def test_a_revoked_key_stops_working_on_an_open_stream(guarded, port):
    with port.open_stream(metadata=key("gone")) as (send, responses):

        def ask():
            send(floats("public", [1], id="mine"))
            return next(responses)

        assert not ask().error_message
        (guarded.folder.parent / "gone").write_text("another-key-0123456789abcdef")
        wait_for(lambda: ask().error_message)
        refusal = ask()
    assert (details(refusal)["code"], refusal.infer_response.id) == ("unauthorized", "mine")
