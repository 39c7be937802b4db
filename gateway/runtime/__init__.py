"""What a worker's parts build on: background tasks, the CPU executor and shared state files."""
