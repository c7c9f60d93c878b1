import pytest
from playwright.async_api import async_playwright, expect

from tests.harness import ADMIN_TOKEN
from tests.support import program, write_wav

expect.set_options(timeout=20_000)


@pytest.fixture
async def browse(harness):
    """Opens a bridge's console in Chromium, with 8 kHz PCM as the microphone's endless loop."""
    errors = []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            errors.append(message.text)  # a breach of the content policy is one

    async def browse(bridge, microphone=bytes(16_000), fragment=f"#token={ADMIN_TOKEN}", **options):
        chromium = program("chromium")
        playwright = await harness.stack.enter_async_context(async_playwright())
        wav = write_wav(harness.folder / "microphone.wav", microphone)
        flags = [
            "--use-fake-ui-for-media-stream",
            "--use-fake-device-for-media-stream",
            f"--use-file-for-fake-audio-capture={wav}",
            "--disable-audio-output",  # plays to a clock, on a machine with no sound card
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--no-proxy-server",
        ]
        browser = await playwright.chromium.launch(executable_path=chromium, args=flags)
        harness.stack.push_async_callback(browser.close)
        page = await (await browser.new_context(**options)).new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", on_console)
        await page.goto(f"{bridge.service.local_url}/console{fragment}")
        return page

    yield browse
    assert errors == []
