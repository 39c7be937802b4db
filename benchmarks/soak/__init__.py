"""Mixed traffic under seeded faults, with every answer checked."""
