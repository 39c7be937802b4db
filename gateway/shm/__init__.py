"""This worker's shared memory."""
