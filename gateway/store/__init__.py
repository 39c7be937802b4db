"""What must outlive a restart, or hold over several gateways. Only the coordinator uses it."""
