import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from page_utils import DESKTOP, PHONE, get_panel, is_unobscured
from playwright.sync_api import expect

from lunar_pilot import pipeline
from lunar_pilot.lab.server import MAX_LIVE_EPISODES
from lunar_pilot.runtime.registry import list_bundled_checkpoints

LAUNCH = {"type": "launch", "task": "arcade", "map": "classic", "pilot": "mpc", "shield": "off", "x": 500, "y": 400}


def fill_form(page, **settings):
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        if isinstance(value, str):
            field.select_option(label=value)
        else:
            field.fill("" if value is None else str(value))


def launch_episode(page, **settings):
    fill_form(page, **{"pace": "16", **settings})
    page.get_by_role("button", name="Launch").click()


@pytest.fixture(scope="module")
def static_page_path(tmp_path_factory):
    return pipeline.lab(static=tmp_path_factory.mktemp("static") / "space") / "index.html"


@pytest.fixture(params=["served", "static"])
def lab_location(request):
    return request.getfixturevalue("lab_url" if request.param == "served" else "static_page_path")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE])
def test_a_typed_instruction_is_obeyed_or_refused(open_page, lab_url, viewport):
    page = open_page(lab_url, viewport=viewport)
    status = page.get_by_role("status")

    def send_instruction(text):
        page.get_by_label("Instruction").fill(text)
        page.get_by_label("Instruction").press("Enter")

    fill_form(page, pace="1")
    send_instruction("Land on the right pad")
    expect(status).to_contain_text("Read as pad = 2", timeout=300_000)  # this may download the encoder
    assert page.input_value("[name=pilot]") == "nano-instructed"
    send_instruction("<b>Knit me a scarf</b>")
    expect(status).to_contain_text("'<b>Knit me a scarf</b>' is refused")
    send_instruction("No, the left one, and hurry")
    expect(page.locator(".instruction-line")).to_contain_text("means pad = 0, manner = quick")
    assert is_unobscured(page, page.get_by_label("Instruction"))

    page.get_by_role("button", name="New start").click()
    fill_form(page, pace="16", x=400, y=300)
    send_instruction("Take the pad on the left, quickly")
    expect(status).to_contain_text("The flight is over: landed.")


def test_place_launch_cut_land_and_seek(open_page, lab_location):
    page = open_page(lab_location)
    status = page.get_by_role("status")
    box = page.locator(".sky").bounding_box()
    page.locator(".sky").click(position={"x": box["width"] / 2, "y": box["height"] * 0.7})
    assert float(page.input_value("[name=x]")) == pytest.approx(500, abs=5)
    assert float(page.input_value("[name=y]")) == pytest.approx(200, abs=25)
    assert page.input_value("[name=fault_at]") == ""
    expect(page.locator(".landing-rule")).to_contain_text(
        "vertical speed 3 m/s, horizontal speed 2 m/s, tilt 8 degrees"
    )

    launch_episode(page, pace="0.5", vy=-3, strength=0.5)
    cut_button = page.get_by_role("button", name="Cut the engine now")
    cut_button.click()
    expect(status).to_contain_text("down to 50%")
    for strength, message in ((0.8, "already at 0.5"), (None, "from 0 to 1"), (0.5, "already"), (-1, "from 0 to 1")):
        fill_form(page, strength=strength)
        cut_button.dispatch_event("click")
        expect(status).to_contain_text(message)
    engine_panel = get_panel(page, "Engine strength")
    expect(engine_panel).to_contain_text("(dashed): 50%")

    launch_episode(page, y=80, vx=0, strength=0.6, fault_at=1)
    expect(page.locator(".outcome")).to_have_text("✓ landed")
    expect(engine_panel).to_contain_text("(solid): 60%. True, and hidden from the pilot (dashed): 60%")
    assert is_unobscured(page, engine_panel)
    page.get_by_label("Time", exact=True).fill("0")
    expect(engine_panel).to_contain_text("(dashed): 100%")

    page.get_by_role("button", name="New start").click()
    expect(status).to_contain_text("Ready to launch")
    launch_episode(page, y=5, strength=0.5)
    expect(status).to_contain_text("inside a hill")


def test_shield_overrides_keyboard_on_a_phone(open_page, lab_location):
    page = open_page(lab_location, viewport=PHONE)
    shield = page.locator("[name=shield] option").nth(1).inner_text()
    launch_episode(page, pilot="keyboard", shield=shield, pace="8", x=500, y=90, vx=0, vy=-2)
    expect(page.locator(".keyboard")).to_contain_text("← → turn")
    assert is_unobscured(page, page.locator(".keyboard"))
    page.keyboard.down("ArrowLeft")
    expect(get_panel(page, "Decision").locator("dd").nth(1)).to_have_text("left off")
    expect(page.locator(".outcome")).to_have_text("✓ landed")
    assert is_unobscured(page, page.locator(".sky"))

    page.keyboard.down("ArrowLeft")  # the auto-repeat of a key that is still held
    slider = page.get_by_label("Time", exact=True)
    assert slider.input_value() == slider.get_attribute("max")
    page.keyboard.up("ArrowLeft")
    page.keyboard.press("v")
    expect(get_panel(page, "Decision")).to_contain_text("Vetoed")


def test_each_browser_has_its_own_episode(lab_url, open_page):
    pages = [open_page(lab_url, viewport=viewport) for viewport in (DESKTOP, PHONE, {"width": 800, "height": 900})]
    launch_episode(pages[0], pilot="<b>mine", map="<b>canyon", pad="0", x=420, y=150, vx=0, vy=-3)
    launch_episode(pages[1], task="gym", pilot="mpc", tilt=10)
    launch_episode(pages[2], pilot="keyboard", x=500, y=100, vx=0, vy=-10)
    for page, outcome in zip(pages, ("✓ landed", "✓ landed", "✕ crashed"), strict=True):
        expect(page.locator(".outcome")).to_have_text(outcome)
    assert pages[0].locator("b").all_inner_texts() == ["<b>mine"]

    pages[1].get_by_label("Time", exact=True).fill("0")
    assert float(pages[1].locator(".readouts dd").last.inner_text()) == pytest.approx(10, abs=0.5)
    expect(pages[2].locator(".cause")).to_contain_text("vertical speed 1")
    expect(pages[2].locator(".cause")).to_contain_text("over the limit of 3")


def test_form_describes_choices_and_ignores_hidden_seed(lab_url, open_page):
    page = open_page(lab_url)
    assert page.locator("legend").all_text_contents() == ["Control", "World", "Start", "Engine fault"]
    fill_form(page, pilot="feedback", shield="recover")
    expect(page.locator(".description")).to_contain_text("fixed feedback law")
    expect(page.locator(".description")).to_contain_text("backup law")

    fill_form(page, map="random", seed=-1)
    page.locator("[name=seed]").blur()
    expect(page.get_by_role("status")).to_contain_text("“Seed” must be")
    fill_form(page, map="high")
    expect(page.locator("[name=y]")).to_have_value("584")  # the default start is below this map's pad
    launch_episode(page, pilot="mpc", shield="off", x=350, vx=0, vy=-2)
    expect(page.locator(".outcome")).to_have_text("✓ landed")


def test_static_export_names_its_own_flag(static_page_path, run_failing_command):
    assert "choose another --static" in run_failing_command("lab", "--static", static_page_path.parent)


def run_client(coroutine):
    """Run on another thread, because Playwright keeps an event loop running on this one."""
    with ThreadPoolExecutor() as executor:
        return executor.submit(asyncio.run, coroutine).result()


async def get_first_replies(lab_url, *requests):
    """Send each request on a socket of its own, and keep them all open until the last has its reply."""
    async with aiohttp.ClientSession() as session:
        sockets = [await session.ws_connect(f"{lab_url}/flight") for _ in requests]
        replies = []
        for socket, request in zip(sockets, requests, strict=True):
            await socket.send_str(request if isinstance(request, str) else json.dumps(request))
            replies.append(await socket.receive_json())
        for socket in sockets:
            await socket.close()
        return replies


@pytest.mark.parametrize(
    ("bad_request", "expected_message"),
    [
        ("{", "invalid json"),
        ("[]", "should be an object"),
        (" " * 5000, "over the limit"),
        ({"type": "open"}, "does not match"),
        (LAUNCH | {"x": float("nan")}, "finite"),
        (LAUNCH | {"x": 2000}, "outside the sky"),
        (LAUNCH | {"task": "gym", "map": None, "x": 0, "y": -1}, "inside a hill"),
        (LAUNCH | {"pad": 3}, "no pad 3"),
        (LAUNCH | {"pilot": str(list_bundled_checkpoints("arcade")["nano"])}, "there is no pilot"),
        (LAUNCH | {"map": "examples/canyon.toml"}, "there is no map"),
        (LAUNCH | {"task": "examples/cartpole.py"}, "there is no task"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) and value.strip() else "",
)
def test_bad_request_is_refused_with_its_cause(lab_url, bad_request, expected_message):
    (reply,) = run_client(get_first_replies(lab_url, bad_request))
    assert expected_message in reply["message"]


def test_episode_count_is_limited(lab_url):
    *accepted, refused = run_client(get_first_replies(lab_url, *[LAUNCH] * (MAX_LIVE_EPISODES + 1)))
    assert {reply["type"] for reply in accepted} == {"begin"}
    assert "is the limit" in refused["message"]
    assert run_client(get_first_replies(lab_url, LAUNCH))[0]["type"] == "begin"


@pytest.mark.parametrize(
    ("path", "headers", "expected_status"),
    [
        ("/", {}, 200),
        ("/", {"Host": "other.example"}, 403),
        ("/flight", {"Origin": "http://other.example"}, 403),
        ("/lab.css", {}, 404),
        ("/..%2fREADME.md", {}, 404),
    ],
)
def test_server_answers_only_its_own_page(lab_url, path, headers, expected_status):
    async def fetch_response():
        async with aiohttp.ClientSession() as session, session.get(lab_url + path, headers=headers) as response:
            return response.status, await response.text()

    status, text = run_client(fetch_response())
    assert status == expected_status
    assert ("answers only to" in text) == (expected_status == 403)
