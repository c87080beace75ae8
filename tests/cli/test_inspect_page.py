"""The page of `inspect --html`, in headless Chromium."""

import itertools
import re

import pytest
from browser import Browser, find_chromium
from inspected_models import BLOCKS, HOSTILE, compiled_network, exported_network

import oarlock
from oarlock.cli.main import main

TABS = ("graph", "stages", "arena", "roofline", "remarks")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not find_chromium():
        pytest.skip("Chromium is not installed")
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def open_page(browser, tmp_path):
    path = tmp_path / "page.html"

    def open_page(artifact, *options):
        assert main(["inspect", str(artifact), "--html", str(path), *map(str, options)]) == 0
        browser.open(path)
        return browser

    yield open_page
    assert browser.evaluate("document.body.dataset.state") == "ready"
    assert (browser.requests, browser.errors) == ([path.as_uri()], [])


def select(page, name):
    page.search(name)
    page.click("#tree .row", name)


def colour_of(page, title):
    return page.evaluate(
        f"""[...document.querySelectorAll("#graph .node:not(.open)")]
        .find((node) => node.querySelector(".title").textContent === "{title}")
        .style.getPropertyValue("--colour")"""
    )


def legend(page):
    return dict(
        page.evaluate(
            """[...document.querySelectorAll("#graph .legend > span")].map((entry) => [
            "#" + entry.firstChild.style.background.match(/\\d+/g)
                .map((n) => Number(n).toString(16).padStart(2, "0")).join(""),
            entry.textContent])"""
        )
    )


@pytest.mark.slow
def test_a_pipeline_has_a_tab_for_its_schedule(open_page, tmp_path):
    artifact = oarlock.compile(exported_network(), mesh={"pp": 2}, stage_starts=["blocks.3"])
    artifact.save(tmp_path / "staged.oar")
    page = open_page(tmp_path / "staged.oar")
    page.click("#schedule-tab")
    tasks = [task for each in artifact.summary()["pipeline"]["positions"] for task in each["tasks"]]
    assert len(page.texts("#schedule .mark")) == len(tasks)
    assert "1, from blocks.3" in page.texts("#schedule td")


def test_the_graph_folds_by_module_and_search_reveals_one(open_page, network):
    page = open_page(network)
    assert page.texts("#graph .node:not(.open) .title")[:3] == ["input ids", "table", "attention"]
    assert page.texts("#graph .title").count("up") == 1
    page.click("#graph .node", "blocks.2", count=2)
    assert page.texts("#graph .title").count("up") == 2
    page.click("#graph .node", "blocks.2", count=2)
    assert page.texts("#graph .title").count("up") == 1

    page.search("tanh")
    assert page.texts("#tree .label") == [f"blocks.{number}.act" for number in range(BLOCKS)]
    page.click("#tree .row", "blocks.11.act")
    assert page.texts("#graph .node.chosen .title") == ["act"]
    assert (
        "fused into aten.linear in blocks.11.up, shared with 11 more" in page.texts("#details")[0]
    )
    top = page.evaluate("document.querySelector('#graph .node.chosen').getBoundingClientRect().top")
    assert 0 < top < page.evaluate("innerHeight")


def test_stages_are_linked_to_each_other_and_to_python(open_page, network):
    page = open_page(network)
    page.click("#stages-tab")
    select(page, "blocks.9.down")

    def chosen(pane):
        return "\n".join(page.texts(f".pane:nth-child({pane}) .line:is(.chosen, .code)"))

    assert "return x + self.down(hidden)" in chosen(1) and "self.up" not in chosen(1)
    assert '"blocks.9.down.weight"' in chosen(2) and "oar.matmul" in chosen(2)
    kernel = page.texts("#details .link")[0]
    assert f"{kernel}:" in chosen(3)

    page.click(".pane:nth-child(1) .line", "hidden = self.act")
    assert set(re.findall(r"blocks\.\d+\.\w+", chosen(2))) == {"blocks.9.up"}
    assert "oar.tanh" in chosen(2) and f"{kernel}:" not in chosen(3)

    page.click(".pane:nth-child(2) .line", "blocks.10.down.bias")
    assert "return x + self.down(hidden)" in chosen(1)
    page.choose(".pane:nth-child(3) select", "plan")
    page.click("#stages input")
    assert f"func.func private @{kernel}(" in chosen(3) and "blocks.9" not in chosen(3)
    assert len(page.texts(".pane:nth-child(1) .line")) == 1


def test_the_arena_has_every_result_and_none_overlap(open_page, network):
    page = open_page(network)
    page.click("#arena-tab")
    boxes = page.evaluate(
        """[...document.querySelectorAll("#arena .mark")].map((mark) => mark.getBBox())
        .map(({ x, y, width, height }) => [x, x + width, y, y + height])"""
    )
    summary = compiled_network().summary()
    # The last launch writes the output.
    assert len(boxes) == summary["launches"] - 1
    for a, b in itertools.combinations(boxes, 2):
        assert min(a[1], b[1]) - max(a[0], b[0]) < 0.01 or min(a[3], b[3]) - max(a[2], b[2]) < 0.01
    assert page.texts("#arena .toolbar span")[0].startswith(
        f"{summary['arena_bytes'] / 1e3:.3g} kB"
    )
    page.click("#arena .mark")
    assert "in table" in page.texts("#details h2")[0]
    page.click("#roofline-tab")
    assert "There is no profile" in page.texts("#roofline")[0]


def test_the_roofline_shows_the_profile_at_its_sizes(open_page, network, profiled):
    trace, printed = profiled
    page = open_page(network, "--profile", trace)
    assert "tokens=50" in page.texts("#facts li")
    page.click("#roofline-tab")
    row = re.search(r"([\d.]+) +([\d.]+) +\d+% +\w+ +(matmul_\d+) +blocks\.\*\.up", printed)
    page.click("#roofline tbody tr", row[3])
    cells = page.texts("#roofline tr.chosen td")
    assert [*cells[3:5], cells[7]] == list(row.groups())
    assert len(page.texts("#roofline circle")) == 3 and len(page.texts("circle.chosen")) == 1
    assert any("FLOP/s in f32" in text for text in page.texts("#roofline text"))


def test_precisions_and_shardings_have_colours(open_page, tmp_path):
    options = {"mesh": {"tp": 2}, "sharding": {"blocks.0.up.weight": ("tp", None)}}
    recipe = oarlock.Recipe("f32", {"blocks.0.down": "int8-weights"})
    oarlock.compile(exported_network(), precision=recipe, **options).save(tmp_path / "model.oar")
    page = open_page(tmp_path / "model.oar")
    assert [legend(page)[colour_of(page, title)] for title in ("up", "down")] == ["f32", "int8"]
    page.choose("#graph select", "sharding")
    found = [legend(page)[colour_of(page, title)] for title in ("table", "up", "down")]
    assert found == ["whole", "split over tp", "partial over tp"]
    page.click("#remarks-tab")
    page.click("#remarks tbody tr", "all_reduce over tp")
    assert "blocks.0.down" in page.texts("#details h2")[0]


def test_names_stay_text(open_page, hostile):
    page = open_page(hostile)
    page.search("</script>")
    page.click("#tree .row")
    assert page.texts("#details h2") == [f"outer.{HOSTILE}"]
    for tab in TABS:
        page.click(f"#{tab}-tab")
        assert page.evaluate("document.querySelectorAll('img, script').length") == 2
    assert f"says {HOSTILE}" in page.texts("#remarks td")
    assert "# </script><img src=x>" in page.texts(".pane .line.chosen")[0]
    select(page, "__proto__.constructor")
    assert page.texts("#details h2") == ["__proto__.constructor"]
