import pytest
from support import manual

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("page", manual.WITH_PYTHON)
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.run_python(page, "cuda")
