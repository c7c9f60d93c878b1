"""Every view at every width, with names and words that do not fit."""

from playwright.async_api import expect

from bridge.call import events
from tests.console.support import address_of, begin, in_the_browser, queue_dials, store
from tests.records.test_dial_queue import ALWAYS

pytestmark = in_the_browser

LONG = "reception_for_the_whole_of_the_northern_region_at_night"
# What sticks out of the window, and each state that is cut off by whatever it lies in.
FAULTS = """() => {
  const page = document.documentElement;
  const faults = page.scrollWidth > page.clientWidth ? ["the page"] : [];
  for (const pill of document.querySelectorAll("main .pill")) {
    const {right} = pill.getBoundingClientRect();
    for (let node = pill; node; node = node.parentElement) {
      if (right > node.getBoundingClientRect().right + 1) faults.push(pill.textContent);
    }
  }
  return faults;
}"""


async def test_nothing_is_cut_off_or_sticks_out(harness, browse):
    agents = {LONG: {"model": {"provider": "echo"}}}
    bridge = await harness.bridge(agents=agents, outbound=ALWAYS)
    facts = {"caller": f"sip:{LONG}@example.com", "agent": LONG}
    happened = events.ToolFinished(LONG, "error", 5, {}, LONG), events.MessageTaken(*[LONG * 3] * 3)
    past = store(bridge, LONG * 5, *happened, reason="operator_hung_up", **facts)
    live = begin(bridge, **facts)
    live.says("caller", LONG * 5)
    await queue_dials(bridge, LONG, 1)
    page = await browse(bridge)
    for address, drawn in {
        "#/": ".calls .pill",
        "#/overview": ".ranked",
        "#/dials": ".dials .pill",
        address_of(past): ".messages li",
        address_of(live): "h1 .live",
    }.items():
        await page.evaluate("address => { location.hash = address }", address)
        await expect(page.locator(drawn).first).to_be_visible()
        for width in (1440, 1120, 1001, 800, 761, 360):
            await page.set_viewport_size({"width": width, "height": 800})
            assert await page.evaluate(FAULTS) == [], (address, width)
