import pytest

from tests.model.training.helpers import build_small_store, disable_html_report


@pytest.fixture(autouse=True)
def skip_html_report(monkeypatch):
    """Fixtures of a wider scope are set up before this one, so their runs have a real report."""
    disable_html_report(monkeypatch)


@pytest.fixture(scope="session")
def small_store(client, tmp_path_factory):
    """The store of `build_small_store`. Tests must not change it."""
    return build_small_store(tmp_path_factory.mktemp("small"), client)
