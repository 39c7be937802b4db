"""`gateway_replicas_wanted`: how right it is, and how well a controller can follow it."""
