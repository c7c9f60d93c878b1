"""The dial queue's page."""

from playwright.async_api import expect

from tests.console.support import (
    button,
    come_back,
    in_the_browser,
    point_at,
    press,
    queue_dials,
    ready,
    rows,
)
from tests.records.support import ask, get
from tests.records.test_dial_queue import ALWAYS

pytestmark = in_the_browser


async def test_lists_are_followed_paged_and_cancelled(harness, browse):
    bridge = await harness.bridge(outbound=ALWAYS)
    page = await browse(bridge, "#/dials")
    await expect(page.get_by_text("No dials yet.")).to_be_visible()
    await queue_dials(bridge, "march & april", 51)
    await queue_dials(bridge, "may", 2)
    await come_back(page)
    await expect(page.locator(".tile b")).to_have_text(["53", "0", "0"])
    await page.get_by_label("List").select_option("march & april")
    await expect(page.locator(".total")).to_have_text("51 dials")
    await press(page, "Next")
    await expect(rows(page)).to_contain_text(["+12025550150"])

    page.once("dialog", lambda dialog: dialog.accept())
    await press(page, "Cancel this list")
    await expect(page.locator(".tile b")).to_have_text(["0", "0", "51"])
    await expect(page.locator(".ranked li")).to_contain_text(["Cancelled51"])
    assert (await get(bridge, "/api/dials/counts", list="may"))["queued"] == 2


async def test_only_the_chosen_dial_is_cancelled(harness, browse):
    bridge = await harness.bridge(outbound=ALWAYS)
    ids = await queue_dials(bridge, "may", 3)
    page = await browse(bridge, "#/dials?state=queued")
    spot = await point_at(await ready(button(rows(page).nth(1), "Cancel")))
    await ask(bridge, "POST", f"/api/dials/{ids[0]}/cancel")
    await come_back(page)
    await expect(page.locator(".total")).to_have_text("2 dials")
    await page.mouse.dblclick(*spot)
    await expect(page.locator(".total")).to_have_text("1 dial")
    (left,) = (await get(bridge, "/api/dials", state="queued"))["dials"]
    assert left["id"] == ids[2]
