"""The smallest Python proxy for one FP32 tensor as JSON, with no framework and no checks.

It shows what uvicorn and gRPC cost, and so how much is left for all that the gateway adds.
"""

import functools
import os
from array import array

import grpc
import numpy as np
import orjson
from tritonclient.grpc import service_pb2, service_pb2_grpc


@functools.cache
def triton():
    channel = grpc.aio.insecure_channel(os.environ["TRITON"])
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


async def infer(model, body):
    tensor = orjson.loads(body)["inputs"][0]
    request = service_pb2.ModelInferRequest(model_name=model)
    request.inputs.add(name=tensor["name"], datatype="FP32", shape=tensor["shape"])
    request.raw_input_contents.append(array("f", tensor["data"]).tobytes())
    response = await triton().ModelInfer(request)
    output, data = response.outputs[0], np.frombuffer(response.raw_output_contents[0], np.float32)
    outputs = [{"name": output.name, "shape": output.shape[:], "data": data}]
    return orjson.dumps({"outputs": outputs}, option=orjson.OPT_SERIALIZE_NUMPY)


async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    reply = await infer(scope["path"].split("/")[3], body) if body else b""
    headers = [(b"content-length", b"%d" % len(reply))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": reply})
