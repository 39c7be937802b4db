"""One pass in the system's Firefox, which Playwright cannot drive. `make check-page` runs this."""

import json
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

from tests.frontends.status import check_page
from tests.support import repository as models
from tests.support.repository import ModelSource, both
from tests.support.servers import free_port

triton, gateway = check_page.triton, check_page.gateway
# geckodriver switches off most of Firefox's own connections. These are the rest.
QUIET = {
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.provider.mozilla.updateURL": "",
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    # With no proxy and no name service, it can reach no other host in any case.
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.dns.disabled": True,
}


@pytest.fixture(scope="module")
def sources():
    echo = ModelSource("echo", both("FILE", "UINT8", [-1]) + both("BIG", "INT64", [1]))
    return {"worker": models.puppet(), "words": models.counter(), "echo": echo}


class Tab:
    def __init__(self, driver):
        self.driver = driver
        self.until = WebDriverWait(driver, 30, 0.05, [StaleElementReferenceException]).until

    def __call__(self, selector, text=""):
        """The first visible element that has this text, once there is one."""

        def find(driver):
            found = driver.find_elements(By.CSS_SELECTOR, selector)
            return next((each for each in found if each.is_displayed() and text in each.text), None)

        return self.until(find, f"no {selector} with {text!r}")

    def type(self, selector, text):
        self(selector).send_keys(Keys.CONTROL, "a")
        self(selector).send_keys(text)

    def holds(self, selector, text):
        self.until(lambda _: self(selector).get_property("value") == text, f"{text!r} is lost")

    def screenshot(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.driver.save_screenshot(Path(folder, f"firefox-{name}.png"))


@pytest.fixture
def tab(gateway, monkeypatch, request):
    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    geckodriver = shutil.which("geckodriver")
    assert firefox and geckodriver, "install Firefox and geckodriver, as `make check-page` does"
    for name in "SE_OFFLINE", "SE_AVOID_STATS":
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MOZ_REMOTE_SETTINGS_DEVTOOLS", "1")  # for services.settings.server
    options = webdriver.FirefoxOptions()
    options.binary_location = firefox
    options.add_argument("-headless")
    options.preferences.update(QUIET)
    # Given the driver's path, Selenium does not run its downloader.
    with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver, free_port())) as driver:
        driver.set_window_size(1280, 1000)
        driver.get(gateway.url)
        tab = Tab(driver)
        try:
            tab("#key").send_keys("ops-key", Keys.ENTER)
            tab("h1", "Working: all 3 models are ready.")
            yield tab
        finally:
            tab.screenshot(request.node.name)


def test_the_page_and_try(tab, tmp_path):
    tab.screenshot("page")
    tab.type("#filter", "o")
    tab("[data-try=words]").click()
    stalling = json.dumps({"model": "words", "parameters": {"count": 9, "stall_at": 2}})
    tab.type("#request", stalling)
    tab("#send").click()
    tab("#answer > div:nth-child(2)")
    tab("#stop").click()
    tab("#timing", "stopped")
    tab.screenshot("stream")

    tab.driver.refresh()
    tab.holds("#request", stalling)
    tab.driver.back()
    tab.until(lambda driver: not driver.find_element(By.ID, "try").is_displayed())
    tab.holds("#filter", "o")

    (file := tmp_path / "a.bin").write_bytes(bytes([0, 255, 13, 10]))
    tab("[data-try=echo]").click()
    tab.type("#request", json.dumps({"model": "echo", "inputs": {"BIG": 2**63 - 1}}))
    tab("[data-input=FILE]").send_keys(str(file))
    tab("#send").click()
    answer = json.loads(tab("#answer", "outputs").text)
    assert answer["outputs"] == {"FILE": [0, 255, 13, 10], "BIG": [2**63 - 1]}
    tab("#copy").click()
    tab("#copy", "Copied")


def test_docs_and_the_key(tab, gateway, tmp_path):
    tab("nav a", "API").click()
    tab(".opblock-summary-path[data-path='/infer']").click()
    tab(".try-out__btn").click()
    tab.type(".body-param__text", typed := '{"model": "worker", "inputs": {"X": [42.5]}}')
    tab.driver.refresh()
    tab.holds(".body-param__text", typed)
    tab(".execute").click()
    tab(".live-responses-table", '"Y"')

    (file := tmp_path / "a.bin").write_bytes(b"{")
    Select(tab(".body-param-content-type select")).select_by_value("multipart/form-data")
    tab.type("[data-param-name=model] input", "echo")
    tab.type("[data-property-name=BIG] input", "77" + Keys.TAB)
    tab("[data-property-name=FILE] input").send_keys(str(file))
    tab(".execute").click()
    answer = json.loads(tab(".live-responses-table .highlight-code pre", "FILE").text)
    assert answer["outputs"] == {"FILE": [123], "BIG": [77]}
    tab.screenshot("docs")

    tab("button.authorize").click()
    tab(".auth-btn-wrapper button", "Logout").click()
    tab.driver.switch_to.alert.accept()
    tab("#key")
    assert "42.5" not in str(tab.driver.execute_script("return Object.values(sessionStorage)"))
    tab.driver.get(gateway.url)
    tab("h1", "needs a key")
