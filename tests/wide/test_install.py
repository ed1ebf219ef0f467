"""The package, installed outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import TOOLS_TEMPLATE, oracle_ids, reference_text, user
from tests.serving import serving

pytestmark = pytest.mark.wide
CHECKOUT = Path(__file__).parents[2]
MAX_INSTALL_BYTES = 150_000_000


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_base_install_is_small_and_serves(folder, tmp_path, source):
    requirement = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT], check=True)
        requirement = next(tmp_path.glob("*.whl"))
    environment = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    subprocess.run([*pip, "install", "--constraint", CHECKOUT / "constraints.txt", requirement], check=True)
    size = sum(path.lstat().st_size for path in environment.rglob("*"))
    print(f"{size / 1e6:.0f} MB")
    assert size < MAX_INSTALL_BYTES
    with serving(folder, program=[environment / "bin/foreword"], cwd=tmp_path) as client:
        response = client.post("/v1/chat/completions/render", json={"messages": [user("hi")]})
    assert response.json()["token_ids"] == oracle_ids(reference_text(TOOLS_TEMPLATE, [user("hi")]))
