"""How many replicas the callers' requests would keep busy: `gateway_replicas_wanted`."""
