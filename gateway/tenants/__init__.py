"""Who may use the gateway, for which models, and how often."""
