"""The smallest grpc.aio proxy: it hands each ModelInfer message on as bytes, and checks nothing."""

import sys

import grpc
import uvloop

SERVICE = "inference.GRPCInferenceService"
OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1))


async def serve(address, triton):
    call = grpc.aio.insecure_channel(triton, OPTIONS).unary_unary(f"/{SERVICE}/ModelInfer")

    async def forward(message, _):
        return await call(message)

    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(forward)}
    handler = grpc.method_handlers_generic_handler(SERVICE, methods)
    server = grpc.aio.server(handlers=[handler], options=OPTIONS)
    server.add_insecure_port(address)
    await server.start()
    print("listening", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
