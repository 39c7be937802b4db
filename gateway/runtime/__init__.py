"""What a worker's parts build on: background tasks, the CPU executor, shared files and locks."""
