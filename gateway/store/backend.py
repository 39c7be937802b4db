"""What a folder and Redis both offer: named bytes, replaced only if they are still as they were."""

from typing import Protocol


class StoreAway(Exception):
    """The store cannot be used now. A write that ends so may still have been made."""


class Backend(Protocol):
    async def get(self, name: str) -> tuple[bytes, float]:
        """Empty if there are none. With them comes the store's clock."""

    async def swap(self, name: str, old: bytes, new: bytes, durable: bool) -> bool:
        """False if someone else was quicker."""

    async def close(self) -> None: ...

    def describe(self, name: str) -> str:
        """Where an operator finds them."""
