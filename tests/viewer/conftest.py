import pytest

from rolltap.viewer import inventory, search


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """In this process, answers cover the whole store however slow the machine is."""
    monkeypatch.setattr(inventory, "READ_SECONDS", 60)
    monkeypatch.setattr(search, "READ_SECONDS", 60)
