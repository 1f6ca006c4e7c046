"""The page: its text, its links and its pictures."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from tegula.explain.layouts import owners
from tegula.layout import Digit, FragmentLayout

HOSTILE = '</script><img src=x onerror=alert(1)> & "so on"'
BROWSER = shutil.which("chromium-headless-shell") or shutil.which("chromium")


class Page(HTMLParser):
    """Every element in order, as its attributes with its "tag", its "text" and the "pane" that it is in."""

    def __init__(self, markup):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        pane = dict(attrs).get("data-name") or (self.open[-1]["pane"] if self.open else None)
        self.elements.append({"class": "", **dict(attrs), "tag": tag, "text": "", "pane": pane})
        self.open += [] if tag == "meta" else self.elements[-1:]

    def handle_endtag(self, tag):
        assert self.open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self.open:
            element["text"] += data

    def text_at(self, key, pane):
        return "".join(e["text"] for e in self.elements if e["pane"] == pane and key in e.get("data-at", "").split())

    def key_of(self, source):
        return next(e["data-at"] for e in self.elements if not e["pane"] and "data-at" in e and source in e["text"])


@pytest.fixture(scope="module")
def markup(explained):
    return explained("cuda:sm_90").html(HOSTILE)


@pytest.fixture(scope="module")
def page(markup):
    return Page(markup)


def test_the_users_text_stays_text_and_nothing_is_fetched(page):
    tags = [element["tag"] for element in page.elements]
    assert tags.count("script") == 1 and not {"img", "link", "iframe", "a"} & set(tags)
    assert not [element for element in page.elements if {"src", "href", "onerror"} & set(element)]
    assert HOSTILE in page.text_at(page.key_of("T.clear"), None)
    assert HOSTILE in page.elements[tags.index("title")]["text"]


@pytest.mark.parametrize(
    ("pane", "product", "load"),
    [
        ("overview", "wgmma, on", "loaded by TMA"),
        ("pipeline", "total += left @ right", "a → left"),
        ("tile-ir", "Matmul", "mode='bulk'"),
        ("cuda", "tg_wgmma", "tma_load"),
        ("ptx", "wgmma.mma_async", "cp.async.bulk"),
    ],
)
def test_each_pane_is_linked_to_the_source(page, pane, product, load):
    at_product, at_load = (page.text_at(page.key_of(source), pane) for source in ("T.gemm", "T.copy(a"))
    assert product in at_product and product not in at_load
    assert load in at_load and load not in at_product


def test_the_picture_of_an_accumulator_is_that_of_the_ptx_manual(page):
    cells = [int(element["text"]) for element in page.elements if "data-thread" in element][: 16 * 16]
    assert cells == [row % 8 * 4 + column % 8 // 2 for row in range(16) for column in range(16)]


def test_copies_and_padding_hide_no_owner():
    layout = FragmentLayout((5,), (Digit(2, None), Digit(3, 0, 2)), (Digit(2, 0, 1),))
    assert [grid.tolist() for grid in owners(layout)] == [[[0, 0, 2, 2, 4]], [[0, 1, 0, 1, 0]]]


@pytest.mark.skipif(not BROWSER, reason="no Chromium")
def test_in_a_browser_the_address_picks_a_pane_and_a_line(markup, page, tmp_path):
    (file := tmp_path / "page.html").write_text(markup, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    address = f"{file.as_uri()}#0/ptx/{page.key_of('T.gemm')}"
    shown = Page(subprocess.run([*command, address], capture_output=True, text=True, timeout=120).stdout)
    assert [e["data-name"] for e in shown.elements if "data-name" in e and "hidden" not in e] == ["ptx"]
    picked = "".join(element["text"] for element in shown.elements if "picked" in element["class"])
    assert "T.gemm" in picked and "wgmma.mma_async" in picked and "T.copy" not in picked
