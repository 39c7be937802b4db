"""The Triton client. This is the only package that uses gRPC."""
