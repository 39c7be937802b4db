"""The way to Triton. The only code that knows gRPC."""
