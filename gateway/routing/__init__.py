"""Takes a decoded request to a replica, and to another one if the first is lost."""
