"""Benchmarks of the gRPC port."""
