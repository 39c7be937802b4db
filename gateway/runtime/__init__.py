"""What every part of a worker builds on: background tasks, shared files and addresses."""
