"""What the master tells the workers about the Triton that it has started."""

from dataclasses import dataclass

from gateway.runtime.state_dir import SharedStateDir


@dataclass(frozen=True, slots=True)
class SupervisorState:
    """The defaults are those of a gateway in front of someone else's Triton."""

    repository: str | None = None
    restarting: bool = False
    model_control: bool = False
    started_empty: bool = False  # the workers must load its models, each by itself

    @classmethod
    def read(cls, state_dir: SharedStateDir) -> "SupervisorState":
        return cls(**state_dir.read("supervisor") or {})

    def write(self, state_dir: SharedStateDir) -> None:
        state_dir.write("supervisor", self)
