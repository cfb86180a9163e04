"""The manual's links, commands and manifests. Unit tests parse the `gpuslice` commands and the settings files."""
import re
import shlex

import pytest
import yaml
from support import BLOCKS, DEPLOY, SYSTEM, container, pod

ROOT = DEPLOY.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# Commands that are too slow to repeat here: what each must start with, and the file that runs it.
RUN_ELSEWHERE = {
    "cargo run -- demo": ("tests/install", "gpuslice demo"),
    "cargo test --workspace": (".ci/run", "cargo test --locked --workspace"),
    "cargo install --locked --git": ("tests/install", "cargo install"),
    "seq 50 | xargs -I{} gpuslice run --detach": ("tests/e2e/operation.rs", "--detach"),
    "deploy/release": ("tests/cluster/test_packages.py", '"release"'),
    "podman run --rm --device gpuslice.io/slice=notebook": ("tests/cluster/test_packages.py", '"--device"'),
    "docker build -f deploy/Containerfile": ("deploy/Containerfile", "docker build -f deploy/Containerfile"),
}


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_block_escapes_the_tests(page):
    text = page.read_text()
    assert set(re.findall(r"^```(.+)", text, re.MULTILINE)) <= {"sh", "yaml", "toml", "text", "console"}
    assert "\n\n    " not in re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not path.startswith("../"), f"{path} is not in the book"
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_book_has_every_page():
    listed = re.findall(r"\((.+\.md)\)", (ROOT / "docs/SUMMARY.md").read_text())
    assert sorted([*listed, "SUMMARY.md"]) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_the_messages_to_search_for_are_in_the_source():
    files = [*ROOT.glob("crates/**/src/**/*.rs"), *ROOT.glob("shim/**/*.rs"), *DEPLOY.glob("chart/templates/*")]
    source = re.sub(r"\\\n\s*", "", "".join(file.read_text() for file in files))
    shown = re.findall(r"^```text\n(.*?)^```", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE | re.DOTALL)
    messages = "".join(shown).splitlines()
    # The API server's own message.
    messages.remove("must be an integer")
    # A message is put together at its placeholders, its punctuation and the names of resources and labels.
    joints = r"\b(?:CAUSE|FOLDER|REQUEST|REASON|SIZE|CARDS|NAME|N|PID|FAULT|LABEL|PODS|FIELD|RESOURCE|RUNTIME|KIND)\b|\.\.\.|[;:,]|\S+/\S+"
    phrases = [phrase.strip() for message in messages for phrase in re.split(joints, message)]
    assert [phrase for phrase in phrases if phrase not in source] == []


def test_the_charts_values_file_shows_every_value():
    def names(schema):
        own = schema.get("items", schema).get("properties", {})
        return {*own, *(name for key, value in own.items() if key != "matchExpressions" for name in names(value))}

    schema = yaml.safe_load((DEPLOY / "chart/values.schema.json").read_text())
    shown = re.findall(r"^[# -]*(\w+):", (DEPLOY / "chart/values.yaml").read_text(), re.MULTILINE)
    # Helm gives `global` to every subchart.
    assert names(schema) - set(shown) == {"global"}


def test_manifests_are_admitted_and_values_fit_the_chart(cluster):
    for block in blocks("yaml"):
        parsed = yaml.safe_load(block)
        if "kind" not in parsed:
            cluster.inside("helm", "template", DEPLOY / "chart", "-f", "-", input=block)
            continue
        stored = yaml.safe_load(cluster.kubectl("create --dry-run=server -o yaml -f -", input=block))
        assert parsed["kind"] != "Pod" or stored["spec"]["schedulerName"] == "gpuslice"


def test_commands_run(cluster):
    cluster.create(pod("trainer", container({BLOCKS: 40})))
    cluster.running("trainer")
    for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line.removesuffix(" | kubectl apply -f -"), comments=True)
        if words[0] == "kubectl":
            cluster.inside(*words, *["--dry-run=server"] * (words[1] == "apply"), cwd=ROOT)
        elif words[0] == "helm":
            assert SYSTEM in words
            cluster.inside(*words, "--dry-run", cwd=ROOT)
        elif words[0] != "gpuslice":
            file, mention = next(place for start, place in RUN_ELSEWHERE.items() if line.startswith(start))
            assert mention in (ROOT / file).read_text()
