"""What one tenant may do. No I/O."""

import fnmatch
import re

from gateway.admission.priority import Priority
from gateway.config.tenants import DEFAULT_TENANT, TenantSettings


class Tenant:
    __slots__ = (
        "_names",
        "_pattern",
        "admin",
        "has_all_models",
        "max_priority",
        "name",
        "rate",
        "sees_errors",
    )

    def __init__(self, name: str, own: TenantSettings, alone: bool = False) -> None:
        """`alone`: no tenants are set, so everyone is this one."""
        highest = own.max_priority or ("high" if name == DEFAULT_TENANT else "normal")
        self.name = name
        self.admin = own.admin
        self.max_priority = Priority[highest.upper()]
        self.rate = own.requests_per_second
        self.has_all_models = "*" in own.models
        # A model's error can quote its input, which may be another tenant's.
        self.sees_errors = own.admin or alone
        self._names = frozenset(own.models)
        patterns = [fnmatch.translate(each) for each in own.models if re.search(r"[*?[]", each)]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def may_use(self, name: str) -> bool:
        """`name` is a model or an alias, as the caller gives it."""
        if self.has_all_models or name in self._names:
            return True
        return bool(self._pattern and self._pattern.match(name))


NOBODY = Tenant("", TenantSettings(models=[]))  # a caller whose key has not been accepted
