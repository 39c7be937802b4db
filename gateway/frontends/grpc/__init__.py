"""Triton's gRPC API."""
