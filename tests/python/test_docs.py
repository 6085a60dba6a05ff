import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_run(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    for example in re.findall(r"```python\n(import .*?)```", text, re.DOTALL):
        exec(example, {})


def test_the_oldest_cuda_is_the_same_everywhere():
    oldest = re.search(r"OLDEST_CUDA ([\d.]+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert f'"nvidia-cuda-nvrtc-cu12>={oldest}"' in (ROOT / "pyproject.toml").read_text()
    stated = re.findall(r"NVRTC ([\d.]+) or newer", " ".join(map(Path.read_text, PAGES)))
    assert set(stated) == {oldest}
