"""The dashboard in a real JupyterLab. With SCREENSHOT=path.png it also leaves its picture.

The tests share one notebook and one kernel. Each runs the cell that it is about.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

pytestmark = pytest.mark.browser
playwright = pytest.importorskip("playwright.sync_api")
nbformat = pytest.importorskip("nbformat")
expect = playwright.expect

CELLS = {
    "dashboard": """import lab
sizes = {"1Ki": 2**10, "64Ki": 2**16, "64Mi": 2**26}
lab.explore(lambda n: lab.workload("mandelbrot", n), {"n": sizes}, devices="cpu/2", share=0.9)""",
    # A kernel of 6 µs every 10 µs, for a second; then four more, with long gaps.
    "timeline": """import lab, numpy as np, pandas as pd
from lab.records.trace import DeviceRecord, Trace, tidy_spans
starts = np.append(np.arange(100_000) * 1e-5, [1.1, 1.3, 1.5, 1.9])
ends = starts + np.where(starts < 1, 6e-6, 0.1)
spans = pd.DataFrame(dict(queued=starts, submit=starts, start=starts, end=ends, device=0))
spans = spans.assign(lane="kernel", kind="kernel", name=np.where(starts < 1, "<i>early", "late"))
lab.explore(lab.Timeline(Trace(2.0, tidy_spans(spans), (DeviceRecord("gpu"),))))""",
    "variants": """import lab, numpy as np
def job(value):
    kernel = lab.Kernel("kernel void f(global int *x) { x[get_global_id(0)] = %s; }" % value)
    return lab.Job(kernel, 64, [np.zeros(64, np.int32)], reference=lambda x: x.fill(1))
lab.explore(job, {"value": ["1", "oops", "2"]}, devices="cpu")""",
    "slow sweep": """import lab, time
if "slow" in globals():
    print("The old one:", slow.wait(0), slow.status.value)
slow = lab.explore(lab.workload("fill", 64), devices="cpu", on_kernel=lambda _: time.sleep(0.02))
slow""",
    "capture": """import lab, numpy as np, pyopencl as cl
source = '''kernel void waste(global uint *x, uint weight) {
    uint i = get_global_id(0), hash = i;
    for (int k = 0; k < 2000; k++)
        hash = (hash ^ (hash >> 7)) * 2654435761u + k;
    x[i] += 1 + weight * hash;
}
kernel void twice(global uint *x) { x[get_global_id(0)] *= 2; }'''
with lab.capture(jobs=True) as cap:
    queue = cl.CommandQueue(context := cl.Context([lab.devices("cpu")[0].handle]))
    program = cl.Program(context, source).build()
    x = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ones(4096, np.uint32))
    program.waste(queue, (4096,), (64,), x, np.uint32(0))
    program.twice(queue, (4096,), (64,), x).wait()
lab.explore(cap)""",
    "blank": "",
}
NOTEBOOK = "window.jupyterapp.shell.currentWidget"
RULER, ROW = 24, 24  # pixels


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    cells = list(map(nbformat.v4.new_code_cell, CELLS.values()))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "try.ipynb")
    settings = folder / "config/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    flags = [
        "--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1",
        f"--port={port}", f"--IdentityProvider.token={token}", "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]  # fmt: skip
    private = os.environ | {"JUPYTER_CONFIG_DIR": str(folder / "config")}
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags], cwd=folder, env=private
    ) as server:
        try:
            for _ in range(600):
                with socket.socket() as knock:
                    if knock.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/lab/tree/try.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def opened(address):
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser")
        )
        page = browser.new_page()
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.goto(address)
        wait_for_kernel(page)
        command(page, "application:toggle-left-area")
        yield page
        browser.close()


@pytest.fixture
def page(opened):
    """It fails a test in which a script raised, or anything was asked of another host."""
    faults = []

    def on_request(request):
        if not re.match(r"http://127\.0\.0\.1|data:|blob:", request.url):
            faults.append(request.url)

    listeners = {"pageerror": lambda error: faults.append(error), "request": on_request}
    for event, listener in listeners.items():
        opened.on(event, listener)
    opened.set_viewport_size({"width": 1180, "height": 1500})
    command(opened, "notebook:clear-all-cell-outputs")
    yield opened
    for event, listener in listeners.items():
        opened.remove_listener(event, listener)
    assert not faults


def wait_for_kernel(page):
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.status == 'idle'")


def command(page, name, **arguments):
    script = "([name, args]) => window.jupyterapp.commands.execute(name, args).then(() => {})"
    page.evaluate(script, [name, arguments])


def run(page, name, source=None):
    """Run a cell to its end, and return its outputs."""
    place = list(CELLS).index(name)
    page.evaluate(f"void ({NOTEBOOK}.content.activeCellIndex = {place})")
    if source:
        page.evaluate(f"s => {NOTEBOOK}.content.activeCell.model.sharedModel.setSource(s)", source)
    command(page, "notebook:run-cell")
    return page.locator(".jp-Cell").nth(place).locator(".jp-OutputArea")


def button(view, name):
    return view.get_by_role("button", name=name, exact=True)


def step(view, name, key="ArrowRight"):
    slider = view.locator(".widget-slider", has=view.page.get_by_text(name, exact=True))
    shown = slider.locator(".widget-readout").inner_text()
    slider.locator(".noUi-handle").press(key)
    expect(slider.locator(".widget-readout")).not_to_have_text(shown)


def settled(view):
    expect(view.locator(".lab-stale")).to_have_count(0)
    expect(button(view, "Stop")).to_be_disabled()


def run_undisturbed(view):
    """A browser that draws or polls takes a core from one device, which changes the findings."""
    view.page.wait_for_timeout(500)
    button(view, "Run").click()
    view.page.wait_for_timeout(1000)
    settled(view)


def point(view, across, lane):
    """On the main chart. Lane -1 is the time axis."""
    box = view.locator("canvas").first.bounding_box()
    return box["x"] + across * box["width"], box["y"] + RULER + (lane + 0.5) * ROW


def drag(view, start, end, lane=1):
    mouse = view.page.mouse
    mouse.move(*point(view, start, lane))
    mouse.down()
    mouse.move(*point(view, end, lane), steps=4)
    mouse.up()


def expect_range(view, *wanted):
    def seconds():
        found = re.findall(r"([\d.]+) (µ|m|)s", view.locator(".lab-range").inner_text())
        return [float(value) * {"µ": 1e-6, "m": 1e-3, "": 1}[unit] for value, unit in found]

    view.page.wait_for_timeout(100)
    assert seconds() == pytest.approx(list(wanted), abs=0.012)


def colour_at(view, across, lane):
    """Red, green, blue and opacity, near the top of a bar, above any label."""
    return view.locator("canvas").first.evaluate(
        """(canvas, [x, y]) => new Promise((done) => requestAnimationFrame(() => done([
            ...canvas.getContext("2d").getImageData(x * canvas.width, y, 1, 1).data])))""",
        [across, RULER + lane * ROW + 6],
    )


def test_each_gesture_of_the_timeline(page):
    view, mouse = run(page, "timeline"), page.mouse
    tip, details = view.locator(".lab-tip"), view.locator(".lab-details")
    expect(view.locator("canvas")).to_be_visible()
    expect(view.locator(".lab-still")).to_be_hidden()
    mouse.move(*point(view, 0.23, 1))
    expect(tip).to_contain_text("kernel 60%")
    assert colour_at(view, 0.23, 1)[3] == pytest.approx(0.6 * 255, abs=3)

    mouse.wheel(0, -3200)  # the kernel sends single bars, in place of the shades
    mouse.click(*point(view, 0.23, 1), button="middle")
    expect(tip).not_to_contain_text("Zoom in")
    for across in np.arange(0.3, 0.4, 0.02):
        mouse.move(*point(view, across, 1))
        if tip.is_visible():
            break
    expect(tip).to_contain_text("kernel <i>early6 µs, from 4")
    mouse.dblclick(*point(view, 0.5, 0))
    expect_range(view)

    drag(view, 0.5, 0.75)
    expect_range(view, 1, 1.5)
    drag(view, 0.6, 0.2)
    expect_range(view, 1.2, 1.7)
    drag(view, 0.2, 0.6, lane=-1)
    expect_range(view, 1.3, 1.5)
    page.keyboard.press("-")
    page.keyboard.press("ArrowLeft")
    expect_range(view, 1.12, 1.52)
    button(view, "Reset zoom").click()
    expect_range(view)

    mouse.click(*point(view, 1.35 / 2, 1))
    expect(details).to_contain_text("100 ms, from 1.3 s")
    details.get_by_text("kernel late on gpu").last.click()
    expect(details).to_contain_text("100 ms, from 1.1 s")
    button(details, "✕").click()
    expect(details).to_be_hidden()

    page.keyboard.down("Shift")
    drag(view, 0.54, 1.0)
    page.keyboard.up("Shift")
    expect(view.locator(".lab-window")).to_contain_text("Window: 1.08")
    assert colour_at(view, 1.37 / 2, 1)[3] == 255
    view.locator(".lab-finding", has_text="No device had anything to do").click()
    expect(view.locator(".lab-finding[aria-pressed=true]")).to_have_count(1)
    assert colour_at(view, 1.37 / 2, 1)[3] < 100 < colour_at(view, 1.77 / 2, 2)[3]
    view.get_by_role("tab", name="Kernels").click()
    expect(view.locator(".lab-panel td:first-child")).to_have_text(["late"])
    button(view, "Zoom to it").click()
    expect_range(view, 1.08, 2)
    button(view, "Clear").click()
    expect(view.locator(".lab-panel td:first-child")).to_have_text(["<i>early", "late"])


def test_each_control_and_button_of_the_dashboard(page):
    view = run(page, "dashboard")
    expect(view.get_by_role("combobox", name="policy")).to_have_value("static")
    expect(view.get_by_role("combobox", name="drive")).to_be_hidden()
    for _ in range(4):
        step(view, "chunks")
    expect(view.locator(".lab-settings")).to_contain_text("chunks=8")
    settled(view)
    run_undisturbed(view)
    page.mouse.click(*point(view, 0.1, 1))
    expect(view.locator(".lab-details pre")).to_contain_text("kernel void mandelbrot(")
    page.keyboard.press("Escape")

    button(view, "Pin").click()
    view.locator(".lab-finding", has_text="imbalance").get_by_text("Apply fix").click()
    expect(view.locator(".lab-outcome").first).to_contain_text("was predicted to save")
    expect(view.locator(".lab-settings").last).to_contain_text("share=0.9")
    expect(view.get_by_role("combobox", name="policy")).to_have_value("auto")
    view.get_by_role("tab", name="Breakdown").click()
    settled(view)
    if path := os.environ.get("SCREENSHOT"):
        margin = ".lab-dashboard { padding: 12px }"
        view.locator(".lab-dashboard").screenshot(path=path, style=margin)
    pinned = view.locator("canvas").last
    pinned.click(position={"x": 0.1 * pinned.bounding_box()["width"], "y": RULER + 1.5 * ROW})
    expect(view.locator(".lab-details h4")).to_contain_text("Pinned: kernel mandelbrot")
    button(view, "Unpin").click()
    expect(view.locator("canvas")).to_have_count(1)

    button(view, "More").click()
    view.get_by_role("combobox", name="drive").select_option("callbacks")
    button(view, "Code").click()
    expect(view.locator(".lab-code")).to_contain_text("devices='cpu/2', drive='callbacks')")
    settled(view)
    line = view.locator(".lab-code").inner_text()
    expect(run(page, "blank", f"print({line}.chunks['size'].sum())")).to_have_text("256")

    view.get_by_role("tab", name="Arrays").click()
    expect(view.locator(".lab-panel")).to_contain_text("1 row for each work-item")
    view.get_by_role("tab", name="Roofline").click()
    expect(view.locator(".lab-panel img")).to_be_visible()

    view.get_by_role("tab", name="Findings").click()
    step(view, "n")
    expect(view.locator(".lab-banner")).to_have_text("Out of date: this run had n=64Ki")
    button(view, "Stop").click()
    expect(view).to_contain_text("Stopped.")
    expect(view.locator(".lab-banner")).to_be_visible()
    button(view, "Run").click()
    expect(view).to_contain_text("Running…")
    step(view, "n", "ArrowLeft")
    settled(view)


def test_a_sweep_ends_when_its_cell_is_run_again_or_its_output_is_cleared(page):
    for _ in range(2):
        view = run(page, "slow sweep")
        view.locator(".lab-toolbar select").select_option("chunks")
        button(view, "Sweep").click()
        expect(view).to_contain_text("Sweeping chunks: ")
    expect(view).to_contain_text("The old one: True Stopped.")
    command(page, "notebook:clear-all-cell-outputs")
    expect(run(page, "blank", "print(slow.wait(20), slow.status.value)")).to_have_text(
        "True Stopped."
    )


# The contrast of each text with the background behind it, as WCAG defines it, and its size.
TEXTS = """(root) => {
    const pen = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const luminance = (colours) => {
        for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (node) => node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
    return [...root.querySelectorAll("*:not(option, :disabled)")]
        .filter((node) => node.checkVisibility({visibilityProperty: true}))
        .filter((node) => [...node.childNodes].some((each) => each.nodeType == 3 && each.data.trim()))
        .map((node) => {
            const {color, fontSize} = getComputedStyle(node);
            const ratio = luminance([...behind(node), color]) / luminance(behind(node));
            return [node.textContent, Math.max(ratio, 1 / ratio), parseFloat(fontSize)];
        });
}"""  # noqa: E501


def test_it_is_legible_in_the_dark_theme_and_in_a_narrow_window(page):
    view = run(page, "variants")
    dashboard, menu = view.locator(".lab-dashboard"), view.get_by_role("combobox", name="value")
    expect(view.locator(".lab-toolbar .lab-error")).to_contain_text("oops")
    menu.select_option("1")
    expect(view.locator("canvas")).to_be_visible()
    view.locator(".lab-toolbar select").select_option("value")
    button(view, "Sweep").click()
    expect(view.locator(".lab-panel")).to_contain_text("value=2 gave a wrong answer")
    settled(view)
    menu.select_option("oops")
    expect(view.locator(".lab-toolbar .lab-error")).to_be_visible()

    page.set_viewport_size({"width": 600, "height": 1500})
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(view.locator(".lab-dark")).to_have_count(1)
    expect(view.locator(".lab-panel img")).to_have_attribute("width", re.compile(r"^[34]\d\d$"))
    assert dashboard.evaluate("(root) => root.scrollWidth <= root.clientWidth")
    texts = dashboard.evaluate(TEXTS)
    command(page, "apputils:change-theme", theme="JupyterLab Light")
    expect(view.locator(".lab-dark")).to_have_count(0)
    assert len(texts) > 20
    assert [each for each in texts if each[1] < 4.5 or each[2] < 12] == []


def test_a_captured_kernel_is_opened_and_tuned_and_a_restart_marks_the_view(page):
    view = run(page, "capture")
    view.locator("tr", has_text="waste").get_by_text("Open").click()
    job = view.locator(".lab-dashboard .lab-dashboard")
    expect(job.locator(".lab-settings")).to_contain_text("devices=")
    job.get_by_role("tab", name="Source").click()
    expect(job.locator(".lab-source")).to_contain_text("2654435761u")
    button(job, "Tune").click()
    expect(job.locator(".lab-attempts")).to_contain_text("the original")
    button(job, "Stop").click()
    settled(job)

    page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel().then(() => {{}})")
    expect(job.locator(".lab-banner")).to_contain_text("has ended")
    expect(job.locator(".lab-controls")).to_have_attribute("inert", "")
    wait_for_kernel(page)


def test_a_reopened_notebook_shows_the_last_picture_with_its_sweep(page):
    view = run(page, "variants")
    view.get_by_role("combobox", name="value").select_option("2")
    view.locator(".lab-toolbar select").select_option("value")
    button(view, "Sweep").click()
    expect(view.locator(".lab-still img")).to_have_count(2)
    expect(view.locator(".lab-still")).to_be_hidden()
    command(page, "docmanager:save")
    page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
    page.reload()
    wait_for_kernel(page)
    expect(view.get_by_text("model not found")).to_have_count(1)
    expect(view.get_by_text("model not found")).to_be_hidden()
    expect(view.get_by_text("with value=2, devices=cpu")).to_be_visible()
    expect(view.locator("img:visible")).to_have_count(2)
