"""Follows the keys files, and puts the digests of their keys on the board."""

from gateway.config.followed_file import Content, FollowedFile
from gateway.config.settings import Settings
from gateway.runtime.board import Board
from gateway.telemetry.logs import log
from gateway.tenants.keys_file import KEYS, Source, owners, parse_keys_file, read_keys_file


class KeysFollower:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._files: dict[Source, FollowedFile] = {}
        self._parsed: dict[Source, Content] = {}
        self._said: set[str] = set()

    def adopt(self, settings: Settings) -> None:
        """A new file is read at once, so that its keys arrive together with its tenant."""
        sources, known = settings.keys_files, self._board[KEYS]
        self._files = {each: self._files.get(each) or FollowedFile(each[2]) for each in sources}
        self._parsed = {each: self._parsed[each] for each in sources if each in self._parsed}
        self._board.put_all(KEYS, {s: known.get(s) or read_keys_file(*s) for s in sources})
        self._log_errors()

    def look(self) -> None:
        changed = False
        for source, file in self._files.items():
            if (content := file.look()) and content != self._parsed.get(source):
                self._parsed[source], changed = content, True
                self._board.put(KEYS, source, parse_keys_file(source, content))
        if changed:
            self._log_errors()

    def _log_errors(self) -> None:
        files = [self._board[KEYS][source] for source in self._files]
        errors = [f"refusing one key: {clash}" for clash in owners(files)[1]]
        for file in files:
            which = "one" if file.lines else "every"
            errors += [f"refusing {which} key: {error}" for error in file.errors]
        for line in errors:
            if line not in self._said:
                log.error("%s", line)
        self._said = set(errors)
