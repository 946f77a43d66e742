import os
import shutil
import subprocess
import sys
import zipfile

from mmconsistent.engine.config import shipped_configs
from tests.helpers import ROOT


def test_a_wheel_carries_its_configs_and_its_report_template(tmp_path):
    source = tmp_path / "source"
    for folder in ("mmconsistent", "configs", "requirements"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = "from mmconsistent.engine.config import shipped_configs; print(*shipped_configs().values(), sep='\\n')"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    listed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert listed.splitlines() == [str(tmp_path / f"site/mmconsistent/configs/{name}.py") for name in shipped_configs()]
    assert (tmp_path / "site/mmconsistent/configs/_base_/consistent_teacher.py").is_file()
    assert (tmp_path / "site/mmconsistent/reports/report.html").is_file()
