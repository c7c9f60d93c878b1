import asyncio
from argparse import Namespace

from bridge import logs
from bridge.audio.clips import shipped_clip
from bridge.call.call import Call
from bridge.call.events import CallEvent, Said
from bridge.call.transcript import Entry
from bridge.cli import CommandError
from bridge.cli.common import check_writable
from bridge.config import Agent, Config, builtin_config
from bridge.local.options import install_hint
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

    config = builtin_config(port=0, max_lag_ms=10_000)
    if options.local:
        config = _with_local_agent(config)
        print("A simulated caller rings the local voice agent and asks it a question.\n")
    else:
        print("A simulated caller rings the echo agent and interrupts it. This takes 15 seconds.\n")
    async with Service(config, [keep_transcript]) as service:
        async with Phone.ring(config, url=service.local_url) as phone:
            await phone.wait_for_agent()
            if options.local:
                await phone.wait_for_silence()
            else:
                await asyncio.sleep(2)
                await _ask(phone, "demo-interruption")
            await _ask(phone, "demo-question", quiet_s=3 if options.local else 0.5)
        phone.save(options.out)

    print(timeline_text(phone.timeline))
    print("\nThe agent waits for 500 ms of silence before it answers. The bridge's transcript:\n")
    for entry in sorted(said):
        cut = f" [cut off at {entry.heard_ms} ms]" if entry.status == "cut" else ""
        print(f"  {entry.speaker:7}{entry.heard_text}{cut}")
    print(f"\nWrote {options.out}: the caller on the left, the agent on the right.")
    if any(entry.text == "[apology]" for entry in said):
        raise CommandError("The model failed; the log above says why.")


async def _ask(phone: Phone, speech: str, quiet_s: float = 0.5) -> None:
    await phone.say(shipped_clip(speech))
    if not await phone.wait_for_agent(30):
        raise CommandError(f"The agent did not answer.\n{timeline_text(phone.timeline)}")
    await phone.wait_for_silence(quiet_s)


def _with_local_agent(config: Config) -> Config:
    if hint := install_hint():
        raise CommandError(f"--local {hint}")
    table = {
        "instructions": "You are a helpful assistant.",
        "recovery": {"mute_s": 25},  # a slow machine should still get its answer
        "model": {"provider": "local"},
    }
    return config.model_copy(update={"agents": {"default": Agent.model_validate(table)}})
