"""The page for new users, typed into one shell from its first launch to its last line."""

import re
import subprocess

from support import PATIENCE, ROOT, eventually, examples_of

PAGE = "docs/getting-started.md"
# What differs from run to run: times, durations, and the step and collective that were reached.
VARIES = re.compile(r"\d{4}-[\dT:.-]+Z|\b\d+s\b|(?<=step )[1-9]\d*|(?<=waits in )\w+ \d+")


def lines_of(text):
    return [VARIES.sub("*", line) for line in text.splitlines() if line]


def until_it_prints(command, shown):
    def run():
        return subprocess.run(command, shell=True, capture_output=True, text=True).stdout

    def has_the_lines_in_order():
        printed = iter(lines_of(run()))
        # On a busy machine a slow start is a stall, which the history adds to its attempt's line.
        return all(any(line.startswith(start) for line in printed) for start in lines_of(shown))

    eventually(has_the_lines_in_order, lambda: f"{command} printed\n{run()}\nand not\n{shown}")


def test_each_command_prints_what_the_page_shows(spawn, torchrun, port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script,) = examples_of(PAGE)
    (tmp_path / "train.py").write_text(script)
    page = (ROOT / PAGE).read_text().replace(":29400", f":{port}")
    blocks = re.findall(r"```(sh|console)\n(.*?)```", page, re.DOTALL)
    assert {kind for kind, _ in blocks} == {"sh", "console"}

    shell = spawn("bash")
    for kind, block in blocks:
        shell.allow(PATIENCE)
        if kind == "sh":
            print(block, "echo typed", file=shell.process.stdin, flush=True)
            assert shell.line() == "typed"
        else:
            for example in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                until_it_prints(*example.split("\n", 1))

    print("jobs -r", file=shell.process.stdin)
    assert shell.finish() == []
