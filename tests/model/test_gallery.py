import pytest

from dermprep.model.gallery import Card, Section, parse_gallery, render_gallery
from tests.browser import get_card_titles, open_page
from tests.helpers import write_file


@pytest.fixture(scope="module")
def browser_page(tmp_path_factory):
    document = render_gallery("Title", [], [Section("All", [Card([], f"n{index}", []) for index in range(250)])])
    with open_page(write_file(tmp_path_factory.mktemp("gallery") / "gallery.html", document)) as page:
        yield page


@pytest.fixture
def last_page(browser_page):
    """The third page of a gallery with the cards n0 to n249."""
    browser_page.fill("#search", "")
    browser_page.click(".section")
    browser_page.click("#next")
    browser_page.click("#next")
    return browser_page


def test_parse_gallery_returns_rendered_cards():
    cards = [Card([b"\xff"], f"</script><b>{index}", ["&"]) for index in range(150)]
    document = render_gallery("Title", [], [Section("Empty", []), Section("<Cards>", cards)])
    assert parse_gallery(document) == {"<Cards>": cards}


def test_last_page_shows_remaining_cards(last_page):
    assert get_card_titles(last_page) == [f"n{index}" for index in range(200, 250)]


def test_last_page_disables_next_button(last_page):
    assert last_page.is_disabled("#next")


def test_search_matches_titles_on_all_pages_ignoring_case(last_page):
    last_page.fill("#search", "N24")
    assert get_card_titles(last_page) == ["n24", *(f"n{index}" for index in range(240, 250))]
