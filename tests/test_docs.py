"""The documents are true: their code runs, as does that of release 0.1.0, and what they link to or name exists."""

import functools
import json
import pkgutil
import re
import runpy

import pytest

from tests.cli.commands import CHAT_TEMPLATE, ROOT
from tests.processes import as_one, run_processes
from tests.test_public_names import COMMANDS, MODULES, NAMES
from tests.tiny_models import GRANITE, save_tiny_checkpoint


def read(*patterns):
    """The text of each matching file, by its path in the repository."""
    files = sorted(file for pattern in patterns for file in ROOT.glob(pattern))
    return {str(file.relative_to(ROOT)): file.read_text(encoding="utf-8") for file in files}


PAGES = read("*.md", "docs/**/*.md")
MANUAL = read("docs/guides/*.md", "docs/reference/*.md")
EXAMPLES = read("examples/*.py")
RELEASED = "tests/fixtures/examples-0.1.0"  # each page's Python as that release printed it; never edit these

# The ranks that a script runs on, and a pattern for what they print. Any other script runs alone.
EXPECTED = {
    "docs/reference/engine.md": (2, r"tensor\(1\."),
    "examples/finetune_lora.py": (2, "transformers loads GraniteMoeForCausalLM"),
    "examples/hf_trainer.py": (2, "train_loss.*saved: .*adapter_config.json"),
    "examples/generate.py": (2, r"rank 0: 'The capital.*rank 0: 'One, two.*rank 1: 'Water boils"),
    "examples/grpo.py": (2, r"(largest difference 0\.0\n.*){2}saved: .*adapter_config.json"),
    "examples/layer.py": (1, r"step 50: loss 0\.[0-4].*tokens for each expert"),
    "examples/rollouts.py": (2, r"(ratio 1\.0.*){4}"),
    "examples/split_transformers.py": (2, "rank 0: .The capital.*rank 1: .Water boils"),
    "examples/train.py": (2, r"step 1: loss 4\..*step 10: loss [0-2]\."),
    "examples/train_deepspeed.py": (2, r"step 1: loss 4\..*step 10: loss [0-2]\."),
    "examples/trl_dpo.py": (2, "rewards/margins.*saved: .*adapter_config.json"),
    "examples/trl_sft.py": (2, "mean_token_accuracy.*saved: .*adapter_config.json"),
    f"{RELEASED}/dispatch.txt": (2, r"torch.Size\(\[10, 128\]\)"),
    f"{RELEASED}/distributed.txt": (2, r"\[4, 5, 6, 7\]"),
    f"{RELEASED}/inference.txt": (2, r"(ratio 1\.0.*){4}"),
    f"{RELEASED}/planning.txt": (1, r"1\.6 1\.0"),
    f"{RELEASED}/training.txt": (2, r"\{'step': 3\}"),
}
# With the trained model, these also know the capital of France.
ANSWERING = {
    "examples/generate.py",
    "examples/split_transformers.py",
    f"{RELEASED}/inference.txt",
    f"{RELEASED}/transformers.txt",
}


def distinct_scripts():
    """By path. A page's blocks continue each other, and a page that still prints the release's code is left out."""
    scripts = read(f"{RELEASED}/*.txt") | EXAMPLES
    for name, page in PAGES.items():
        script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
        if script and script not in scripts.values():
            scripts[name] = script
    return scripts


SCRIPTS = distinct_scripts()


@pytest.fixture(scope="module")
def tiny_granite(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"), chat_template=CHAT_TEMPLATE)


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """Runs a script in an empty folder, with `model` in Granite's place, and returns what its ranks print."""
    monkeypatch.chdir(tmp_path)

    def run(name, model):
        ranks, _ = EXPECTED.get(name, (1, ""))
        (tmp_path / "example.py").write_text(SCRIPTS[name].replace(GRANITE, str(model)), encoding="utf-8")
        script = functools.partial(runpy.run_path, str(tmp_path / "example.py"), run_name="__main__")
        result = as_one(run_processes([script] * ranks, as_ranks=ranks > 1, timeout=1700))
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def assert_expected(name, printed):
    assert name not in EXPECTED or re.search(EXPECTED[name][1], printed, re.DOTALL), printed


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_runs(name, run_script, tiny_granite):
    assert_expected(name, run_script(name, tiny_granite))
    if name == "examples/train.py":
        assert re.match(r"step 11: loss [0-2]\.", run_script(name, tiny_granite)), "a second run resumes"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", [name for name, script in SCRIPTS.items() if GRANITE in script])
def test_a_script_runs_on_the_trained_model(name, run_script):
    printed = run_script(name, GRANITE)
    assert_expected(name, printed)
    assert name not in ANSWERING or "Paris" in printed


def test_no_script_escapes_its_check():
    assert {*EXPECTED, *ANSWERING} <= set(SCRIPTS)
    assert [name for name, page in MANUAL.items() if "```py\n" in page] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_opens_with_the_launch_line_that_a_guide_prints(name):
    ranks, _ = EXPECTED[name]
    line = f"python {name}" if ranks == 1 else f"torchrun --standalone --nproc-per-node {ranks} {name}"
    assert line in EXAMPLES[name].splitlines()[:5]
    assert any(line in page for page in MANUAL.values())


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page, flags=re.DOTALL)


def anchors_of(file):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(file.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", without_code_blocks(PAGES[name])):
        path, _, anchor = link.partition("#")
        target = (ROOT / name).parent / path if path else ROOT / name
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("name", [name for name in PAGES if name != "CHANGELOG.md"])  # it may name what is gone
def test_source_paths_and_dotted_names_exist(name):
    """A path starts at the repository or at the package. One with a word in capitals is a pattern."""
    page = re.sub(r"\]\([^)\s]+\)", "]", PAGES[name])
    packages = [init.parent.name for init in ROOT.glob("ep_moe/*/__init__.py")]
    folders = "|".join(["ep_moe", "tests", "benchmarks", "launch", "examples", "docs", r"\.ci", *packages])
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/(?:[\w./*-]*[\w/*])?", page)
    paths += [f"benchmarks/{module}.py" for module in re.findall(r"-m benchmarks\.(\w+)", page)]
    real = [path for path in paths if not re.search(r"[A-Z]{2}", path)]
    assert [path for path in real if not any([*ROOT.glob(path), *ROOT.glob(f"ep_moe/{path}")])] == []
    for dotted in set(re.findall(r"(?<![\w.])ep_moe(?:\.\w+)+", page)):
        pkgutil.resolve_name(dotted)  # raises with the part that is missing


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if name != "README.md" and f"]({name})" not in PAGES["README.md"]] == []


def test_the_api_index_lists_each_public_name_beside_a_page_that_shows_it():
    listed, module = set(), None
    for line in PAGES["docs/reference/api.md"].splitlines():
        if line.startswith("## "):
            module = line.strip("# `")
        elif link := re.search(r"^\|.*\]\(([^)#]+)", line):
            page = (ROOT / "docs/reference" / link[1]).read_text(encoding="utf-8")
            for name in re.findall(r"`([\w.]+)`", line):
                assert re.search(rf"\b{name}\b", page), f"{link[1]} does not show {name}"
                listed.add(f"{module}.{name}")
    exported = {f"{module}.{name}" for module in MODULES for name in pkgutil.resolve_name(module).__all__}
    entry_points = {name for name in NAMES if name.startswith("ep_moe.integrations.")}
    assert listed == (exported | entry_points) - {*MODULES, "ep_moe.integrations"}


def test_the_manual_names_only_flags_that_exist():
    ours = set(re.findall(r"--[\w-]+", " ".join(COMMANDS.values())))
    of_launchers = {"--standalone", "--nproc-per-node", "--max-restarts", "--nodes"}
    of_lm_eval = {"--tasks", "--batch_size", "--model_args"}
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(MANUAL.values())))
    assert named - ours - of_launchers - of_lm_eval == {"--help"}


def test_the_chart_shows_each_case_that_has_a_peer():
    """If it does not, run `python -m benchmarks.chart`."""
    ratios = [
        f"{min([*case['peers'].values(), case.get('torch_us', 1e9)]) / case['us']:.2f}"
        for name in ("experts", "mla", "sparse", "kda", "sampling")
        for case in json.loads((ROOT / f"benchmarks/results/h100-{name}.json").read_text())["results"]
        if case["peers"]
    ]
    assert len(ratios) > 20
    assert re.findall(r">(\d\.\d\d)</text>", (ROOT / "docs/speed.svg").read_text(encoding="utf-8")) == ratios
