"""One browser for all the tests here, and so one event loop.

It is Chromium, or Debian's Firefox with CONSOLE_BROWSER=firefox; see docs/console.md.
"""

import contextlib
import os

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.conftest import checked_harness
from tests.console.support import IS_FIREFOX, PCM, Network
from tests.harness import ADMIN_TOKEN
from tests.processes import running
from tests.support import program, speech, until, write_wav

DEADLINE_MS = 20_000
expect.set_options(timeout=DEADLINE_MS)

CHROMIUM_FLAGS = [
    "--use-fake-ui-for-media-stream",
    "--use-fake-device-for-media-stream",
    "--disable-audio-output",  # plays to a clock, on a machine with no sound card
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
]
FIREFOX_SETTINGS = {
    "media.navigator.streams.fake": True,  # a tone of 1,000 Hz
    "media.navigator.permission.disabled": True,
    "media.autoplay.default": 0,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.update.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
}


async def launch_chromium(playwright, folder, stack):
    """Its microphone is recorded speech, in an endless loop."""
    wav = write_wav(folder / "microphone.wav", speech(PCM))
    flags = [*CHROMIUM_FLAGS, f"--use-file-for-fake-audio-capture={wav}"]
    return await playwright.chromium.launch(executable_path=program("chromium"), args=flags)


async def launch_firefox(playwright, folder, stack):
    """It plays nothing without a sound card, so it gets one that discards the sound."""
    socket = folder / "pulse"
    env = os.environ | {"HOME": str(folder), "PULSE_SERVER": f"unix:{socket}"}
    modules = ["module-null-sink", f"module-native-protocol-unix auth-anonymous=1 socket={socket}"]
    flags = ["-n", "--exit-idle-time=-1", *(f"--load={module}" for module in modules)]
    await stack.enter_async_context(running(program("pulseaudio"), *flags, env=env))
    await until(socket.exists)
    return await playwright.firefox.launch(
        executable_path=program("firefox-esr"),
        channel="moz-firefox",
        firefox_user_prefs=FIREFOX_SETTINGS,
        env=env,
    )


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def browser(tmp_path_factory):
    launch = launch_firefox if IS_FIREFOX else launch_chromium
    async with contextlib.AsyncExitStack() as stack:
        playwright = await stack.enter_async_context(async_playwright())
        browser = await launch(playwright, tmp_path_factory.mktemp("browser"), stack)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="package")
async def harness(tmp_path):
    async with checked_harness(tmp_path) as harness:
        yield harness


@pytest_asyncio.fixture(loop_scope="package")
async def browse(browser, harness):
    """Opens a bridge's console, through `page.network`. The page's clock can be moved on."""
    errors = []

    def on_console(message):
        is_network = "Failed to load resource" in message.text or "ws://" in message.text
        if message.type == "error" and not is_network:
            errors.append(message.text)  # a breach of the content policy is one

    async def browse(bridge, address="", token=ADMIN_TOKEN, context=None, **options):
        network = await harness.stack.enter_async_context(Network(bridge).running())
        if context is None:
            context = await browser.new_context(locale="en-US", **options)
            harness.stack.push_async_callback(context.close)
            context.set_default_timeout(DEADLINE_MS)
            await context.clock.install()
        page = await context.new_page()
        page.network = network
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", on_console)
        await page.goto(f"{network.url}/console#{f'token={token}' if token else ''}")
        if token:
            await page.locator("main .view").wait_for()
        if address:
            await page.evaluate("address => { location.hash = address }", address)
        return page

    yield browse
    assert errors == []
