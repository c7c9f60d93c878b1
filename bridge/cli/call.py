import asyncio
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from bridge.audio.clips import Clip, read_clip
from bridge.audio.tones import KEYS
from bridge.cli import CommandError
from bridge.cli.common import check_writable, config_or_builtin
from bridge.config import Config
from bridge.settings import refuse_misnamed
from bridge.testing import CallFailed, Phone
from bridge.testing.report import timeline_text

_GREETING_WAIT_S = 3
_INTERRUPT_AFTER_S = 1


async def run(options: Namespace) -> None:
    config, clips = config_or_builtin(options), [_read_speech(path) for path in options.speech]
    if not set(options.keys) <= set(KEYS):
        raise CommandError("--keys takes 0-9, *, # and A-D")
    if options.out:
        check_writable(options.out)
        if options.out.exists() and any(map(options.out.samefile, options.speech)):
            raise CommandError(f"--out would overwrite {options.out}, which is to be played")
    numbers = {"from_number": options.caller, "to_number": options.to}
    try:
        async with Phone.ring(config, url=options.url, carrier=options.carrier, **numbers) as phone:
            await phone.wait_for_agent(_GREETING_WAIT_S)
            for turn in [*clips, options.keys] if options.keys else clips:
                if options.interrupt:
                    await asyncio.sleep(_INTERRUPT_AFTER_S)
                else:
                    await phone.wait_for_silence()
                await (phone.press(turn) if isinstance(turn, str) else phone.say(turn))
                await phone.wait_for_agent()
            await phone.wait_for_silence(1)
    except CallFailed as error:
        raise CommandError(f"The call failed: {error}") from None
    print(timeline_text(phone.timeline))
    if any(moment.what == "bridge hangs up" for moment in phone.timeline):
        print("The bridge ended the call; its log says why.")
    if options.out:
        phone.save(options.out)
        print(f"Wrote {options.out}: the caller on the left, the agent on the right.")
    if not phone.heard.audio:
        raise CommandError("The agent never spoke; the bridge's log says why.")
    if any(map(phone.heard.contains, _last_resorts(config))):
        raise CommandError("The model failed, and a recording said so; run `callbridge check`.")


def _read_speech(path: Path) -> Clip:
    try:
        refuse_misnamed(path)
    except ValueError as error:
        raise CommandError(str(error)) from None
    clip = read_clip(path)
    if clip.is_silent:  # not refused, as that is how to try a caller who says nothing
        print(f"{path} holds only silence.")
    return clip


def _last_resorts(config: Config) -> Iterator[Clip]:
    """What a caller hears when no model is left. A line carries no other sign of that."""
    for agent in config.agents.values():
        yield agent.clip(
            "leave-message" if agent.take_message and config.records.audio else "apology"
        )
        if agent.recovery.transfer_to:
            yield agent.clip("transferring")
