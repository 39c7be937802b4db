"""The rows of the board that say how a gateway was started, and what its settings are now."""

from dataclasses import dataclass
from typing import NamedTuple

from gateway.config.settings import Settings
from gateway.config.sources import SettingsSource
from gateway.runtime.board import Board, Value
from gateway.runtime.messages import Method


@dataclass(frozen=True, slots=True)
class Setup:
    source: SettingsSource | None = None  # None if there is no config file to follow
    has_master: bool = False  # it replaces a worker that is killed
    looks_only: bool = False  # for `doctor`: it loads and logs nothing


class Revision(NamedTuple):
    """A reload counts even if it changes no setting, since a file that one names may differ."""

    number: int
    settings: Settings


class Reloads(NamedTuple):
    ok: int = 0
    error: int = 0
    problem: str = ""  # why the file, as it is now, is not in use
    digest: str = ""  # of the file as it was last read


@dataclass(frozen=True, slots=True)
class SupervisorState:
    """Of the Triton that the master has started. The defaults are those of someone else's."""

    repository: str | None = None
    restarting: bool = False
    model_control: bool = False
    started_empty: bool = False  # the coordinator must load its models, each by itself


SETUP = Value("setup", Setup())
GENERATION = Value("generation", 0)  # how many coordinators there have been
SETTINGS = Value[Revision | None]("settings", None)
RELOADS = Value("reloads", Reloads())
SUPERVISOR = Value("supervisor", SupervisorState())
WORKERS = Value("workers", frozenset[int]())  # the pids of those that have started

STARTED = Method[[], None]("started")  # is answered once Triton has had its first poll
REREAD = Method[[], None]("reread")
SET_SUPERVISOR = Method[[SupervisorState], None]("set supervisor")


def first_board(setup: Setup, settings: Settings) -> Board:
    board = Board()
    board.set(SETUP, setup)
    board.set(SETTINGS, Revision(0, settings))
    return board


def settings_on(board: Board) -> Settings:
    revision = board.get(SETTINGS)
    assert revision
    return revision.settings
