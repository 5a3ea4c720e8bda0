"""Runs the Rust tests that slow-tests.txt does not list. scripts/test calls it."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

SLOW_TESTS = Path(__file__).with_name("slow-tests.txt")
# A second program uses the cores while the last tests of the first one wait.
PROGRAMS_AT_ONCE = 2
ROUTINE_LINE = re.compile(r"|running \d+ tests?|test .*\.\.\. ok")


@dataclass
class Program:
    """One test target's executable."""

    target: str
    path: str
    folder: Path

    def call(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.path, *arguments],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )

    def test_names(self) -> list[str]:
        listing = self.call("--list")
        if listing.returncode != 0:
            sys.exit(f"error: {self.target} cannot list its tests:\n{listing.stdout}")
        return re.findall(r"^(\S+): test$", listing.stdout, re.MULTILINE)

    def run(self, slow_names: list[str]) -> tuple[bool, str]:
        """Gives whether the tests passed, and a report without the lines of those that did."""
        started = time.monotonic()
        skips = [f"--skip={name}" for name in slow_names]
        ended = self.call(f"--test-threads={max(2, os.cpu_count() or 0)}", "--exact", *skips)
        lines = [line for line in ended.stdout.splitlines() if not ROUTINE_LINE.fullmatch(line)]
        has_passed = ended.returncode == 0
        verdict = "passed" if has_passed else f"FAILED with status {ended.returncode}"
        heading = f"{self.target} {verdict} in {time.monotonic() - started:.0f} s"
        return has_passed, "\n    ".join([heading, *lines])


def built_programs(cargo_messages: str) -> Iterator[Program]:
    for message in map(json.loads, cargo_messages.splitlines()):
        if message.get("executable") and message["profile"]["test"]:
            folder, target = Path(message["manifest_path"]).parent, message["target"]
            name = "lib" if target["kind"] == ["lib"] else target["name"]
            yield Program(f"{folder.name}/{name}", message["executable"], folder)


def slow_rules() -> list[tuple[str, ...]]:
    lines = (line.strip() for line in SLOW_TESTS.read_text().splitlines())
    return [tuple(line.split()) for line in lines if line and not line.startswith("#")]


def choose(programs: Iterator[Program]) -> list[tuple[Program, list[str]]]:
    """Gives each program that has quick tests, with the names of its slow ones."""
    rules, used, chosen = slow_rules(), set(), []
    for program in programs:
        own_rules = [rule for rule in rules if fnmatchcase(program.target, rule[0])]
        names, slow_names = program.test_names(), []
        for name in names:
            if matching := [rule for rule in own_rules if fnmatchcase(name, rule[1])]:
                used.update(matching)
                slow_names.append(name)
        if len(slow_names) < len(names):
            chosen.append((program, slow_names))
    if unused := [" ".join(rule) for rule in rules if rule not in used]:
        sys.exit("\n    ".join([f"error: these lines of {SLOW_TESTS} match no test:", *unused]))
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("messages", type=Path, help="the JSON that cargo test --no-run printed")
    parser.add_argument("--check", action="store_true", help="check the list, and run nothing")
    arguments = parser.parse_args()
    chosen = choose(built_programs(arguments.messages.read_text()))
    if arguments.check:
        return
    failed = []
    pool = ThreadPoolExecutor(PROGRAMS_AT_ONCE)
    try:
        runs = {pool.submit(program.run, slow): program for program, slow in chosen}
        for run in as_completed(runs):
            has_passed, report = run.result()
            print(report, flush=True)
            if not has_passed:
                failed.append(runs[run].target)
    finally:
        # After Ctrl-C, no further program starts.
        pool.shutdown(cancel_futures=True)
    if failed:
        sys.exit(f"error: tests failed in {', '.join(failed)}")


if __name__ == "__main__":
    main()
