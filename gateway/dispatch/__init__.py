"""Takes a decoded request through admission to a replica, and to another if need be."""
