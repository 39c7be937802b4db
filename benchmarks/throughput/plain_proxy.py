"""The proxy that one would write with FastAPI, pydantic and tritonclient.

It is given every ordinary advantage: one shared asynchronous client, uvloop and httptools, no
access log or middleware, pydantic's own JSON parser and writer, and binary tensors.
"""

import contextlib
import os

import numpy as np
import tritonclient.grpc.aio as grpc
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

JSON_LENGTH = "Inference-Header-Content-Length"


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[float | str] | None = None
    parameters: dict[str, int] | None = None


class FloatTensor(Tensor):
    data: list[float] | None = None  # a union for each value would be slower


class TextQuery(BaseModel):
    inputs: list[Tensor]


class Query(BaseModel):
    inputs: list[FloatTensor]


class Reply(BaseModel):
    model_name: str
    outputs: list[FloatTensor]


@contextlib.asynccontextmanager
async def lifespan(app):
    async with grpc.InferenceServerClient(os.environ["TRITON"]) as app.state.triton:
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/health/live")
async def live():
    return {}


@app.post("/v2/models/{model}/infer")
async def infer(model: str, request: Request):
    body = await request.body()
    binary = JSON_LENGTH in request.headers
    offset = int(request.headers.get(JSON_LENGTH, len(body)))
    query = (TextQuery if model == "embed" else Query).model_validate_json(body[:offset])
    inputs = []
    for tensor in query.inputs:
        dtype = triton_to_np_dtype(tensor.datatype)
        if binary:
            array = np.frombuffer(body, dtype, np.prod(tensor.shape), offset)
            offset += array.nbytes
        else:
            array = np.array(tensor.data, dtype)
        inputs.append(grpc.InferInput(tensor.name, tensor.shape, tensor.datatype))
        inputs[-1].set_data_from_numpy(array.reshape(tensor.shape))

    result = await app.state.triton.infer(model, inputs)

    arrays = {o.name: result.as_numpy(o.name) for o in result.get_response().outputs}
    outputs = [
        FloatTensor(
            name=name,
            datatype=np_to_triton_dtype(array.dtype),
            shape=array.shape,
            data=None if binary else array.ravel().tolist(),
            parameters={"binary_data_size": array.nbytes} if binary else None,
        )
        for name, array in arrays.items()
    ]
    text = Reply(model_name=model, outputs=outputs).model_dump_json(exclude_none=True).encode()
    if binary:
        return Response(b"".join([text, *arrays.values()]), headers={JSON_LENGTH: str(len(text))})
    return Response(text, media_type="application/json")
