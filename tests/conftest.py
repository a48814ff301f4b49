import functools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import pathalg as pa
from pathalg.cli.main import main

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 720}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the notebook and the commands that tests start


def reference(name):
    return json.loads((DATA / name).read_text())


def unavailable(reason):
    """What a developer's machine may lack, CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or unavailable(f"{names[0]} is not installed")


@functools.cache
def hub_model(name):
    try:
        model = pa.load(name)
        pa.trace(model, "a")
    except pa.PathalgError as error:
        unavailable(f"the hub model {name} cannot be had: {error}")
    return model


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the command in an empty folder, and give its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pathalg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def tab():
    """A Chromium tab for all of a file's tests, since opening it takes longer than most of them."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program("chromium", "chromium-browser", "google-chrome"))
        yield chromium.new_context(offline=True, permissions=["clipboard-read"]).new_page()


@pytest.fixture
def visit(tab, tmp_path):
    """Open a page offline. Afterwards, it must have raised no error and asked for nothing."""
    faults, file = [], tmp_path / "page.html"
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: message.type == "error" and faults.append(message.text),
        "request": lambda sent: sent.url.startswith((file.as_uri(), "blob:")) or faults.append(sent.url),
    }

    def opened(text, size=LAPTOP, address="", theme="light"):
        file.write_text(text, "utf-8")
        tab.set_viewport_size(size)
        tab.emulate_media(media="screen", color_scheme=theme)
        tab.goto("about:blank")  # or a change of address alone would keep the last page
        tab.goto(file.as_uri() + address)
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield opened
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []
