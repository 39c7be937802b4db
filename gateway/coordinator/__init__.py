"""The process that polls Triton, and owns health, loading, settings and metrics for all workers."""
