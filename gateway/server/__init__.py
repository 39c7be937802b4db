"""The processes of `serve`: the master, its workers, and their HTTP connections."""
