"""The main paths through a page, in Firefox."""

import shutil
from pathlib import Path

import pytest
from conftest import CONFIGS, missing, write
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

pytestmark = pytest.mark.peers


class Firefox:
    def __init__(self, driver):
        self.driver = driver

    def open(self, folder):
        self.driver.get(Path(folder, "dashboard.html").resolve().as_uri())
        self.wait("[...document.querySelectorAll('.plot')].every(plot => plot.querySelector('.main-svg'))")
        self.wait("document.documentElement.scrollWidth <= innerWidth")

    def wait(self, condition):
        WebDriverWait(self.driver, 30, 0.1).until(lambda driver: driver.execute_script(f"return {condition}"))

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return self.driver.find_element("css selector", selector)


@pytest.fixture(scope="module")
def firefox():
    binary, geckodriver = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
    if not (binary and geckodriver):
        missing("firefox and geckodriver are not on PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = binary
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver)) as driver:
        driver.set_window_size(800, 900)
        yield Firefox(driver)


def test_from_the_worst_minute_to_a_request_and_its_step(cli, firefox):
    workload = {"num_prompts": 400, "request_rate": 2, "input_len": [100, 4000], "output_len": 40}
    cli(write("s.yaml", {"mode": "timing", "slo": {"ttft_ms": 150}, "workload": workload}), "--out", "run")
    firefox.open("run")
    firefox.one("#worst").send_keys(Keys.ENTER)
    firefox.wait(
        "['time', 'requests'].every(id => (([a, b]) => b - a == 60)(document.getElementById(id).layout.xaxis.range))"
    )
    assert "that were sent from" in firefox.one("#request-count").text
    link = firefox.one("#request-table tbody a")
    link.send_keys(Keys.ENTER)
    assert f"request {link.text}" in firefox.one("#life h3").text and "decoding" in firefox.one("#phases").text
    step = firefox.one("#life-steps a")
    step.send_keys(Keys.ENTER)
    assert firefox.one("#step-title").text.lower().startswith(f"{step.text} of")


def test_from_a_finding_to_its_rows_and_block(cli, firefox):
    cli(CONFIGS / "faults/missing_qkv_offset.yaml", "--out", "run")
    firefox.open("run")
    firefox.all("#findings a")[-1].send_keys(Keys.ENTER)
    assert "✗ wrong here" in firefox.one("#step-table").text and firefox.all("mark")
    block = firefox.all("tr.wrong .block")[-1]
    block.send_keys(Keys.ENTER)
    assert f"History of block {block.text}" in firefox.one("#block-history").text


def test_a_sweep_and_a_validation(cli, firefox):
    cli("sweep", CONFIGS / "budget.yaml", "--set", "workload.num_prompts=20", "--out", "sweep")
    firefox.open("sweep")
    Select(firefox.one("[aria-label=Lines]")).select_by_visible_text("Mean TPOT (ms)")
    firefox.wait("document.getElementById('lines').layout.yaxis.title.text == 'Mean TPOT (ms)'")
    rows = "Llama-3.1-8B,h100,vllm,100,20,1,30,7\nLlama-3.1-8B,a100,vllm,900,20,4,90,9\n"
    write("m.csv", f"model,hardware,engine,input_len,output_len,concurrency,ttft_ms,tpot_ms\n{rows}")
    cli("validate", write("s.yaml", ""), "m.csv", "--out", "scores")
    firefox.open("scores")
    Select(firefox.one("[aria-label=GPU]")).select_by_visible_text("a100")
    firefox.wait("document.querySelectorAll('#mean_tpot_ms .point').length == 1")
    assert "over 1 run;" in firefox.one("#filtered").text
