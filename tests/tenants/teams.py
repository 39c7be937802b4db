"""Tenants whose key is their name."""

from gateway.errors import Unauthorized
from tests.support.shared import keys_of


def tenant_of(settings, header):
    """Its name, by the keys files as they are now. Empty if the header is refused."""
    try:
        return keys_of(settings).check(settings, header).tenant.name
    except Unauthorized:
        return ""


def as_tenant(name, **more):
    return {"Authorization": f"Bearer {name}-key", **more}


def with_keys(folder, **tenants):
    """Writes each tenant's keys file, and returns the setting `tenants`."""
    folder.mkdir(exist_ok=True)
    for name in tenants:
        (folder / f"{name}.keys").write_text(f"# {name}\n{name}-key\n")
    return {name: {"keys_file": f"{name}.keys", **own} for name, own in tenants.items()}
