"""The manual's examples, run and type-checked against the installed wheel."""

import sys

import pytest
from support import ROOT, examples_of

PAGES = ["python/README.md", "docs/python.md", "docs/asyncio.md", "docs/loader.md"]


@pytest.fixture
def run(spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_example(code, *launcher):
        server = spawn("rankstore", "serve", "--listen", "127.0.0.1:0")
        address = server.line().removeprefix("listening on tcp://")
        (tmp_path / "example.py").write_text(code.replace("127.0.0.1:29500", address))
        return spawn(sys.executable, *launcher, "example.py", RANK=0, WORLD_SIZE=1).finish()

    return run_example


def test_the_packages_page(run):
    outputs = list(map(run, examples_of("docs/python.md")))
    token = int(outputs[3][0].split()[0])
    assert outputs == [
        [],
        [],
        ["b'10.0.0.1:5000' 1 True", "[b'node-0']"],
        [f"{token} b'node-5' False"],
        ["[1, 2, 3, 4]"],
    ]
    assert list(map(run, examples_of("python/README.md"))) == [["b'10.0.0.1:5000'"]]


def test_the_page_on_asyncio(run):
    assert list(map(run, examples_of("docs/asyncio.md"))) == [["b'hello'", "[b'node-0']"]]


def test_the_loaders_page(run):
    code, sampled, streamed = examples_of("docs/loader.md")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    torchrun += ["--nproc-per-node", "2"]
    assert "".join(run(code, *torchrun)).count("samples") == 2 * 3 * 8
    resumed = "".join(run(code, *torchrun))
    assert resumed.count("epoch 2") == resumed.count("samples") == 2 * 3
    for example, steps in (sampled, 5), (streamed, 6):
        assert "".join(run(example, *torchrun)) == f"{steps} steps" * 2


MISTAKES = """
import rankstore.asyncio

async def main(store: rankstore.asyncio.Store) -> None:
    await store.add("n", "1")
    text: str = await store.get("k")
    store.set("k", "v")
"""


def test_mypy_passes_the_examples_and_finds_mistakes(spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = [code for page in [*PAGES, "docs/membership.md"] for code in examples_of(page)]
    for number, code in enumerate(examples):
        (tmp_path / f"example_{number}.py").write_text(code)
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    mypy = [sys.executable, "-m", "mypy", "--config-file", ROOT / "python" / "pyproject.toml", "."]
    # Our settings have mypy take PyTorch's classes for `Any`.
    mypy.append("--allow-subclassing-any")
    errors = [line for line in spawn(*mypy).finish(status=1) if ": error:" in line]
    assert [line.split(": ")[0] for line in errors] == [f"mistakes.py:{n}" for n in (5, 6, 7)], (
        errors
    )
