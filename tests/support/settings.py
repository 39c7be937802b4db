"""Reads settings as a gateway does at its start."""

from gateway.config.sources import SettingsSource


def load_settings(flags=None, config_file=None):
    """Returns the settings, and the warnings."""
    return SettingsSource(flags, config_file).load()
