"""The examples in the documentation run, each page as one session in an empty folder."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import operator_table
import pytest
import tvm
from harness import free_ports

from tvm_sparse_ext.frontend.convert import CONVERTERS
from tvm_sparse_ext.tools import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_python(page, folder):
    """From a file, because TVMScript and tf.function read their own source."""
    script = folder / f"{page.stem}.py"
    script.write_text("\n".join(blocks(page, "python")))
    runpy.run_path(str(script), run_name="__main__")


def check_server(script):
    """The page's lines as a shell runs them, but on ports that are free."""
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    for port, free in zip(("8500", "8501"), free_ports(), strict=True):
        script = re.sub(rf"\b{port}\b", str(free), script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["bash", "-ec", f"trap 'kill $!' EXIT\n{script}"],
        env={**os.environ, "PATH": path, "no_proxy": "127.0.0.1"},
        text=True,
    )
    assert json.loads(printed.splitlines()[-1])["predictions"][1] == 0.5


@pytest.fixture(scope="module")
def quick_start(tmp_path_factory):
    """The folder that the quick start leaves, which the other pages go on from."""
    folder = tmp_path_factory.mktemp("quick_start")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_python(ROOT / "docs/quick-start.md", folder)
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, quick_start, tmp_path, monkeypatch, request):
    if "pyspark" in "".join(blocks(page, "python")):
        pytest.importorskip("pyspark")
        pytest.importorskip("pandas")
        if not shutil.which("java"):
            pytest.skip("Spark needs Java")
    if page.name == "cuda.md" and not tvm.cuda().exist:
        pytest.skip("no CUDA device, and no stand-in")
    if blocks(page, "js") and not shutil.which("node"):
        pytest.skip("needs Node.js")
    converters = dict(CONVERTERS)
    request.addfinalizer(lambda: (CONVERTERS.clear(), CONVERTERS.update(converters)))
    shutil.copytree(quick_start, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv(
        "PYSPARK_SUBMIT_ARGS", "--master local[2] --conf spark.ui.enabled=false pyspark-shell"
    )
    if page.name != "quick-start.md":
        run_python(page, tmp_path)
    if page.name == "serving.md":
        return check_server(blocks(page, "sh")[0])
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("tvm-sparse "):
            assert cli.main(shlex.split(line, comments=True)[1:]) == 0
    for code in blocks(page, "js"):
        (tmp_path / "example.mjs").write_text(code)
        printed = subprocess.check_output(["node", "example.mjs"], text=True)
        assert code.endswith(f"// {printed}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\(([\w./-]+)[)#]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_operator_table_is_current():
    assert operator_table.PAGE.read_text().endswith(operator_table.table()), "run `make format`"
