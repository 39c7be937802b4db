"""Reads `--since` as people type it. No I/O."""

import re
from datetime import UTC, datetime, time, timedelta

_UNITS = {
    name: seconds
    for names, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 7 * 86_400),
    )
    for name in names.split()
}
_AMOUNT = r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-z]+) ?"
_DAYS_AGO = {"today": 0, "yesterday": 1}
HELP = "a length such as 90m, 2h or 7d, a time such as 2026-03-01 14:30, today or yesterday"


def read_since(given: str, now: datetime) -> float:
    """In seconds since 1970. A time that names no zone is local, as `now` is."""
    text = " ".join(given.lower().split())
    try:
        since = _read(text, now)
    except (ValueError, KeyError, OverflowError):
        raise ValueError(f"give {HELP}") from None
    if since > now.timestamp():
        shown = now.astimezone().isoformat(" ", "seconds")
        raise ValueError(f"that is in the future, since it is now {shown}; add a date or a zone")
    return since


def _read(text: str, now: datetime) -> float:
    if re.fullmatch(f"(?:{_AMOUNT})+", length := text.removesuffix("ago").lstrip("-")):
        amounts = re.findall(_AMOUNT, length)
        if all(unit in _UNITS for _, unit in amounts):
            return now.timestamp() - sum(float(count) * _UNITS[unit] for count, unit in amounts)
    if epoch := re.fullmatch(r"@?([0-9]{10}(?:\.[0-9]+)?)|([0-9]{13})", text):
        return float(epoch[1]) if epoch[1] else int(epoch[2]) / 1000
    text = re.sub(r" ?(z|utc|gmt)$", "+00:00", text)
    text = re.sub(r" (?=[-+][0-9:]{2,5}$)", "", text)
    text = re.sub(r"(^| )([0-9]:)", r"\g<1>0\2", text)
    word, _, clock = text.partition(" ")
    if re.match("[0-9]{2}:", text):
        word, clock = "today", text
    if word in _DAYS_AGO:
        at = time.fromisoformat(clock) if clock else time()
        day = now.astimezone(at.tzinfo).date() - timedelta(_DAYS_AGO[word])
        return datetime.combine(day, at).timestamp()
    text = re.sub(r"^([0-9]{4})/([0-9]{2})/", r"\1-\2-", text)
    # Python would read the zone of a bare date as a time of day.
    text = re.sub(r"^([0-9]{4}-[0-9]{2}-[0-9]{2})(?=[-+])", r"\1 00:00", text)
    return datetime.fromisoformat(text.upper()).timestamp()


def write_time(seconds: float) -> str:
    """Rounded down, so that `--since` with a record's time finds that record."""
    moment = datetime.fromtimestamp(seconds - 1e-6 if seconds > 1 else 0, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
