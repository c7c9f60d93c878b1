"""A call's timeline as text, with the delays that the caller felt."""

from collections.abc import Sequence

from bridge.testing.phone import Moment

# What each kind of moment is measured from.
_SINCE = {
    "agent starts": {"dialled": "dialling", "caller stops": "the caller stopped", "key": "the key"},
    "agent cut off": {"caller starts": "the caller started", "key": "the key"},
}


def timeline_text(timeline: Sequence[Moment]) -> str:
    lines = []
    for at, moment in enumerate(timeline):
        line = f"{moment.at_s:7.3f} s  {moment.what}"
        causes = _SINCE.get(moment.what, {})
        for earlier in reversed(timeline[:at]):
            if earlier.what in causes:
                delay_ms = (moment.at_s - earlier.at_s) * 1000
                line = f"{line:27}{delay_ms:5.0f} ms after {causes[earlier.what]}"
            if earlier.what in causes or earlier.what in (moment.what, "agent starts"):
                break
        lines.append(line)
    return "\n".join(lines)
