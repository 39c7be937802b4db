"""What a gateway's processes share, for tests that run in one."""

from array import array

from gateway.runtime.shared_numbers import SharedNumbers, new_table
from gateway.tenants.keys import ApiKeys
from gateway.tenants.keys_file import read_keys_file


class LocalNumbers:
    """Several of these that are given the same `blocks` act as workers."""

    def __init__(self, row=0, blocks=None):
        self.row = row
        self._blocks = {} if blocks is None else blocks

    def block(self, size, *name):
        return self._blocks.setdefault(name, array("d", bytes(8 * size)))


def new_numbers():
    return SharedNumbers(new_table())


def keys_of(settings):
    """As the files are now."""
    keys = ApiKeys()
    keys.follow(settings, {each: read_keys_file(*each) for each in settings.keys_files}, {})
    return keys
