from html.parser import HTMLParser

import pytest
from support import FIXTURES, run
from support.synthetic import llama, written

import ckpttool

HOSTILE = '"><script src=//example.invalid></script>.1.weight'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_inspection_page_shows_who_holds_what(tmp_path):
    run(
        "reshard",
        written(tmp_path / "in.pt", layers=4, with_optimizer=True),
        tmp_path / "out",
        "--tp",
        "2",
        "--pp",
        "2",
    )
    run("inspect", tmp_path / "out", "--stats", "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    held = {value.partition(":")[0] for name, value in page.attributes if name == "title" and "rank_000003" in value}
    assert held == {f"rank_000003/model.safetensors, {part}" for part in ("2", "3", "other")}
    assert "exp_avg_sq" in page.text
    assert "polyline" in page.tags


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    for seed in (0, 1):
        checkpoint = llama(seed=seed)
        checkpoint.weights[HOSTILE] = checkpoint.weights["lm_head.weight"]
        ckpttool.convert(checkpoint, tmp_path / f"{seed}.safetensors")
    for command, status in ((["inspect", "--stats"], 0), (["diff", tmp_path / "0.safetensors"], 1)):
        run(*command, tmp_path / "1.safetensors", "--html", tmp_path / "page.html", status=status)
        page = Page(tmp_path / "page.html")
        assert HOSTILE in page.text
        assert "script" not in page.tags
        assert not {"src", "href"} & {name for name, _ in page.attributes}
    assert "layer 1" in page.text


def test_a_page_never_replaces_a_checkpoint(tmp_path):
    source = written(tmp_path / "in.pt")
    assert "no HTML page" in run("inspect", source, "--html", source, status=2).err
    run("validate", source)


@pytest.mark.oracle
def test_the_verification_page_has_the_loss_curve(tmp_path):
    flags = ["--json", "--reload", "--html", tmp_path / "page.html"]
    losses = run("verify", FIXTURES / "hf" / "llama", *flags).json["losses"]
    page = Page(tmp_path / "page.html")
    assert all(f"{loss:.6g}" in page.text for loss in losses)
    assert "polyline" in page.tags
