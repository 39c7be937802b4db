"""The refusals of a token that are more than a message."""

from gateway.errors import Forbidden, Unauthorized


class UnknownSigner(Unauthorized):
    """No known key has signed it. The provider may have a new one, even under the same id."""

    def __init__(self, has_its_key: bool) -> None:
        super().__init__(
            "the token's signature fits none of the provider's keys; get a new token, or retry "
            "in a few seconds if the provider has just changed its keys"
        )
        self.has_its_key = has_its_key


class NoTenant(Forbidden):
    def __init__(self, subject: str) -> None:
        super().__init__(
            "the token is valid, but its claims match no tenant; ask an admin to let you in "
            "(tenants.NAME.claims)"
        )
        self.subject = subject  # for the log
