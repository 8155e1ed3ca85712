import pytest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """An empty kernel cache, which child processes inherit."""
    monkeypatch.setenv("KIRIGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
