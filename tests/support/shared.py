"""What a gateway's processes share, for tests that run in one."""

from gateway.runtime.shared_numbers import SharedNumbers, new_table
from gateway.tenants.keys import ApiKeys
from gateway.tenants.keys_file import read_keys_file


def new_numbers():
    return SharedNumbers(new_table())


def keys_of(settings):
    """As the files are now."""
    keys = ApiKeys()
    keys.follow(settings, {each: read_keys_file(*each) for each in settings.keys_files})
    return keys
