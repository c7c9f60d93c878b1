import asyncio
from argparse import Namespace

from bridge import logs
from bridge.audio.clips import shipped_clip
from bridge.call.call import Call
from bridge.call.events import CallEvent, Said
from bridge.call.transcript import Entry
from bridge.cli import CommandError
from bridge.cli.common import check_writable
from bridge.config import builtin_config
from bridge.server import Service
from bridge.testing import Phone
from bridge.testing.report import timeline_text


async def run(options: Namespace) -> None:
    check_writable(options.out)
    logs.configure("warning")
    said: set[Entry] = set()

    def keep_transcript(call: Call, event: CallEvent) -> None:
        if isinstance(event, Said):
            said.add(event.entry)

    print("A simulated caller rings the echo agent and interrupts it. This takes 15 seconds.\n")
    config = builtin_config(port=0, max_lag_ms=10_000)
    async with Service(config, [keep_transcript]) as service:
        async with Phone.ring(config, url=service.local_url) as phone:
            await phone.wait_for_agent()
            await asyncio.sleep(2)
            for speech in ("demo-interruption", "demo-question"):
                await phone.say(shipped_clip(speech))
                if not await phone.wait_for_agent():
                    raise CommandError(
                        f"The agent did not answer.\n{timeline_text(phone.timeline)}"
                    )
                await phone.wait_for_silence()
        phone.save(options.out)

    print(timeline_text(phone.timeline))
    print(
        "\nThe echo agent waits for 500 ms of silence before it answers. The bridge's transcript:\n"
    )
    for entry in sorted(said):
        cut = f" [cut off at {entry.heard_ms} ms]" if entry.status == "cut" else ""
        print(f"  {entry.speaker:7}{entry.heard_text}{cut}")
    print(f"\nWrote {options.out}: the caller on the left, the agent on the right.")
