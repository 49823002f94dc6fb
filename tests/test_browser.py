"""The dashboard in a real JupyterLab. With SCREENSHOT=path.png it also leaves its picture."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.browser
playwright = pytest.importorskip("playwright.sync_api")
nbformat = pytest.importorskip("nbformat")

CELL = """import lab
sizes = {"1Ki": 2**10, "64Ki": 2**16, "64Mi": 2**26}
lab.explore(lambda n: lab.workload("mandelbrot", n), {"n": sizes}, devices="cpu/2", share=0.9)"""


@pytest.fixture
def address(tmp_path):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "try.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    flags = [
        "--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1",
        f"--port={port}", f"--IdentityProvider.token={token}", "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]  # fmt: skip
    private = os.environ | {"JUPYTER_CONFIG_DIR": str(tmp_path / "config")}
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags], cwd=tmp_path, env=private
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


@pytest.fixture
def page(address):
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser")
        )
        page = browser.new_page(viewport={"width": 1500, "height": 1300})
        page.set_default_timeout(90_000)
        playwright.expect.set_options(timeout=90_000)
        page.goto(address)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
            " == 'idle'"
        )
        page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")
        yield page
        browser.close()


def test_a_slider_redraws_a_fix_applies_and_stop_stops(page):
    expect, output = playwright.expect, page.locator(".jp-OutputArea-output")
    kernels = output.locator("rect", has_text="queued for")

    def slider(name):
        return output.locator(".widget-slider", has=page.get_by_text(name, exact=True))

    expect(kernels).to_have_count(2)
    for _ in range(4):
        shown = slider("chunks").locator(".widget-readout").inner_text()
        slider("chunks").locator(".noUi-handle").press("ArrowRight")
        expect(slider("chunks").locator(".widget-readout")).not_to_have_text(shown)
    expect(kernels).to_have_count(8)

    expect(output).not_to_contain_text("Running…")
    if path := os.environ.get("SCREENSHOT"):
        output.screenshot(path=path)
    finding = output.locator(".widget-hbox", has_text="imbalance, saves").last
    finding.get_by_role("button", name="Apply fix").click()
    expect(slider("share").locator(".widget-readout")).to_have_text("auto")

    slider("n").locator(".noUi-handle").press("ArrowRight")
    expect(slider("n").locator(".widget-readout")).to_have_text("64Mi")
    expect(output).to_contain_text("Running…")
    output.get_by_role("button", name="Stop").click()
    expect(output).to_contain_text("Stopped.")
