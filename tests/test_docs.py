"""The examples in the README and the docs run as written, and the reference is current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from samples import generate_planted_ratings
from typer.testing import CliRunner

from spark_cf import CFModel, Recommender
from spark_cf.cli.app import build_app
from spark_cf.io.options import ReadOptions
from spark_cf.ml.recommendations import RecommendationMethods

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INTRODUCTORY_PAGES = ("README.md", "getting-started.md", "shop.md")


def extract_examples(page):
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text("utf-8"))


def extract_anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)", prose.lower())
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def to_test_case(page):
    marks = () if page.name in INTRODUCTORY_PAGES else pytest.mark.slow
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.classic
@pytest.mark.parametrize("page", [to_test_case(page) for page in PAGES if extract_examples(page)])
def test_documented_examples_run(spark, page, tmp_path, monkeypatch):
    rows = generate_planted_ratings(noise=0.6).assign(
        timestamp=lambda frame: 10**9 + 1000 * frame.index
    )
    rows[300:].to_csv(tmp_path / "ratings.csv", index=False)
    (tmp_path / "incoming").mkdir()
    rows[:300].to_csv(tmp_path / "incoming" / "monday.csv", index=False)
    (tmp_path / "leavers.txt").write_text("5\n")
    # Python and the JVM each have a working directory.
    monkeypatch.chdir(tmp_path)
    hadoop = spark._jvm.org.apache.hadoop.fs
    local_filesystem = hadoop.FileSystem.getLocal(spark._jsc.hadoopConfiguration())
    previous_directory = local_filesystem.getWorkingDirectory()
    namespace = {"spark": spark}
    local_filesystem.setWorkingDirectory(hadoop.Path(str(tmp_path)))
    try:
        for language, code in extract_examples(page):
            if language == "python":
                exec(code, namespace)
            for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
                result = CliRunner().invoke(build_app(), shlex.split(line)[1:])
                assert result.exit_code == 0, f"{line}\n{result.output}"
    finally:
        local_filesystem.setWorkingDirectory(previous_directory)


def test_reference_matches_declared_settings_and_flags():
    script = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    assert script["render_page"]() == script["PAGE"].read_text("utf-8")


def test_reference_documents_every_public_method_and_read_option():
    members = {
        name: member
        for public_class in (CFModel, RecommendationMethods, Recommender)
        for name, member in vars(public_class).items()
        if name[0] != "_" and "spark-cf's own use" not in (member.__doc__ or "")
    }
    names = {*members, *ReadOptions.model_fields} - {
        "state",
        "from_model",
        "spark",
        "read",
        "write",
    }
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", text)] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_doc_links_resolve(page):
    def is_valid_link(path, anchor):
        target = page.parent / (path or page.name)
        return target.exists() and (not anchor or anchor in extract_anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    assert [link for link in links if not is_valid_link(*link)] == []
