import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.model import predict
from dermprep.model.gallery import Card, parse_gallery
from dermprep.model.inference import review
from dermprep.pipeline.datasets.tables.review import read_decisions
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.provenance.outputs import OutputDirectory
from tests.browser import get_card_titles, open_page
from tests.helpers import encode_with_orientation, read_csv, write_file, write_pair

IMAGE_IDS = ["=1+1", 'a,"b";\'c', "<img src=x onerror=alert(1)> é"]
HEIGHT, WIDTH = 60, 90


def read_cards():
    return parse_gallery(Path("out/review.html").read_bytes())["Masks"]


def test_card_limit_keeps_least_confident_cards_and_all_rows(monkeypatch):
    monkeypatch.setattr(review, "MAX_CARD_COUNT", 2)
    writer = review.ReviewWriter(OutputDirectory("out", "predict"), ["lesion"])
    for confidence in (0.5, 0.1, 0.9, 0.3):
        row = review.ReviewRow(f"n{confidence}", confidence, 1, 0.1, 1, "no", 1, 1)
        writer.add_row(row, Card([], row.id, []))
    writer.write_files({})
    assert [card.title for card in read_cards()] == ["n0.1", "n0.3"]
    assert len(read_csv("out/predictions.csv")) == 4


def test_preview_format_depends_on_merged_card_count(trained_run, monkeypatch):
    formats = list(review.PREVIEW_FORMATS.values())
    monkeypatch.setattr(review, "PREVIEW_FORMATS", {1: formats[0], 2: formats[-1]})
    for name in "ab":
        write_file(f"{name}.jpg", np.kron(generate_lesion(0, 48, 64)[0], np.ones((16, 16, 1), np.uint8)))
        predict(trained_run, f"{name}.jpg", "out")
    sizes = {card.title: Image.open(io.BytesIO(card.images[0])).size for card in read_cards()}
    assert sizes == {"a": (768, 576), "b": (384, 288)}


class TestPage:
    """A browser shows the masks of `IMAGE_IDS`, whose files have an EXIF orientation."""

    @pytest.fixture(scope="class")
    @classmethod
    def browser_page(cls, tmp_path_factory):
        directory = tmp_path_factory.getbasetemp()
        with open_page(write_file(directory / "blank.html", ""), directory) as page:
            yield page

    @pytest.fixture
    def page(self, browser_page, trained_run):
        for seed, image_id in enumerate(IMAGE_IDS, start=300):
            write_file(f"images/{image_id}.png", encode_with_orientation(generate_lesion(seed, HEIGHT, WIDTH)[0], 6))
        predict(trained_run, "images", "out")
        browser_page.goto(Path("out/review.html").resolve().as_uri())
        return browser_page

    @staticmethod
    def press_keys(page, *keys):
        if not page.is_visible("dialog"):
            page.click("#start")
        for key in keys:
            page.keyboard.press(key)

    @staticmethod
    def drag_box(page, x_min, y_min, x_max, y_max):
        bounds = page.locator("#canvas image").bounding_box()
        scale = bounds["width"] / WIDTH
        page.mouse.move(bounds["x"] + x_max * scale, bounds["y"] + y_max * scale)
        page.mouse.down()
        page.mouse.move(bounds["x"] + x_min * scale, bounds["y"] + y_min * scale)
        page.mouse.up()

    @staticmethod
    def get_decisions(page):
        page.reload()
        return dict(zip(get_card_titles(page), page.locator("figure .decision").all_text_contents(), strict=True))

    def save_csv(self, page):
        with page.expect_download() as download:
            self.press_keys(page, "s")
        return shutil.copy(download.value.path(), "review.csv")

    def test_decisions_survive_reload(self, page):
        self.press_keys(page, "a", "r", "a", "u")
        assert list(self.get_decisions(page).values()) == ["accepted", "rejected", "undecided"]

    def test_held_key_and_shortcut_decide_nothing_more(self, page):
        self.press_keys(page, "Control+a")
        for _ in range(3):
            page.keyboard.down("r")
        page.keyboard.up("r")
        assert list(self.get_decisions(page).values()) == ["rejected", "undecided", "undecided"]

    def test_enter_enlarges_focused_card(self, page):
        page.locator("figure").nth(1).press("Enter")
        assert page.inner_text("#viewer-title") == get_card_titles(page)[1]
        assert page.locator("#canvas image").bounding_box()["height"] > 400

    def test_filter_hides_decided_cards(self, page):
        titles = get_card_titles(page)
        self.press_keys(page, "a", "Escape")
        page.select_option("#filter", "undecided")
        assert get_card_titles(page) == titles[1:]

    def test_copy_of_directory_has_no_decisions(self, page):
        self.press_keys(page, "a")
        page.goto(Path(shutil.copytree("out", "copy"), "review.html").resolve().as_uri())
        assert set(self.get_decisions(page).values()) == {"undecided"}

    def test_decision_is_dropped_for_other_image_with_same_id(self, page, trained_run):
        self.press_keys(page, "a", "a", "a")
        write_pair(f"images/{IMAGE_IDS[0]}.png", None, 7)
        predict(trained_run, "images", "out", overwrite=True)
        assert self.get_decisions(page) == dict.fromkeys(IMAGE_IDS, "accepted") | {IMAGE_IDS[0]: "undecided"}

    def test_box_replaces_only_its_mask_and_decision(self, page, trained_run):
        titles = get_card_titles(page)
        self.press_keys(page, "a", "r")
        self.drag_box(page, 10, 5, 40, 30)
        assert predict(trained_run, "images", "out", boxes=self.save_csv(page)).written == titles[2:]
        assert self.get_decisions(page) == dict(zip(titles, ["accepted", "rejected", "undecided"], strict=True))

    def test_ids_and_boxes_round_trip(self, page, trained_run):
        for _ in IMAGE_IDS:
            self.press_keys(page)
            self.drag_box(page, -5, 5, 40, 30)
            page.keyboard.down("Shift")
            self.drag_box(page, 50, 40, 80, 55)
            page.keyboard.up("Shift")
            self.press_keys(page, "ArrowRight")
        predict(trained_run, "images", "out", boxes=self.save_csv(page))
        assert {row["id"] for row in read_csv("review.csv")} == {"'=1+1", *IMAGE_IDS[1:]}
        assert [row["boxes"] for row in read_csv("out/predictions.csv")] == ["0 5 40 30; 50 40 80 55"] * 3

    def test_build_takes_saved_decisions(self, page, build_store):
        titles = get_card_titles(page)
        self.press_keys(page, "r", "a")
        shutil.copytree("out", "images", dirs_exist_ok=True)
        assert build_store("images", review=self.save_csv(page)).plan.accepted_masks == titles[1:2]

    def test_saved_decisions_load_in_another_directory(self, page):
        self.press_keys(page, "a")
        self.drag_box(page, 10, 5, 40, 30)
        expected = Path(self.save_csv(page)).read_bytes()
        page.goto(Path(shutil.move("out", "moved"), "review.html").resolve().as_uri())
        page.set_input_files("#file", "review.csv")
        page.get_by_text("Loaded the decisions for 2").first.wait_for()
        assert Path(self.save_csv(page)).read_bytes() == expected

    def test_full_storage_is_reported_and_decisions_can_be_saved(self, page):
        page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('quota') } }")
        self.press_keys(page, "a", "r")
        assert "Save the CSV" in page.inner_text("dialog .message")
        assert [x.value for x in read_decisions(self.save_csv(page))] == ["accepted", "rejected", "undecided"]
        page.evaluate("hasUnstoredChanges = false")  # or leaving the page would open a dialog

    def test_contour_follows_mask_with_hole(self, browser_page):
        rows, columns = np.indices((HEIGHT, WIDTH))
        radius = np.hypot(rows - 35, columns - 20)
        mask = (radius > 8) & (radius < 24)
        script = """([path, width, height, gridSize]) => {
            const [context, shape] = [new OffscreenCanvas(1, 1).getContext("2d"), new Path2D(path)];
            const scale = (index, length) => (Math.floor(index) + 0.5) / length * gridSize;
            return Array.from({length: width * height}, (_, i) =>
                +context.isPointInPath(shape, scale(i % width, width), scale(i / width, height), "evenodd")).join("");
        }"""
        path = review.trace_contours(RunLengthMask.from_array(mask))
        inside = np.array(list(browser_page.evaluate(script, [path, WIDTH, HEIGHT, review.CONTOUR_GRID_SIZE]))) == "1"
        assert (inside != mask.ravel()).sum() < 0.01 * mask.sum()
