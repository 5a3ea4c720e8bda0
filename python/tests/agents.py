"""Real torchrun agents on one machine. Each node has a loopback address, which is its name."""

import json
import subprocess
import sys
from pathlib import Path

from support import eventually

HERE = Path(__file__).parent


def python(code):
    return ["--no-python", sys.executable, "-c", code]


def shell(script):
    return ["--no-python", "sh", "-c", script]


def places(agents):
    return [agent.line() for agent in agents]


class Job:
    def __init__(self, spawn, folder):
        self.spawn, self.stop, self.url = spawn, folder / "stop", None
        self.python = sys.executable
        # For a worker that is a shell.
        self.idles = f"until [ -e {self.stop} ]; do sleep 0.1; done"

    def agent(self, flags, *script, node=1, conf="ttl=3", **environment):
        command = [self.python, "-m", "torch.distributed.run", "--rdzv-backend", "rankstore"]
        command += ["--rdzv-endpoint", self.url, "--local-addr", f"127.0.0.{node}"]
        command += ["--rdzv-conf", conf, *flags.split()]
        return self.spawn(*command, *script or [HERE / "idle_worker.py", self.stop], **environment)

    def agents(self, count, flags, *script, **options):
        return [self.agent(flags, *script, node=node + 1, **options) for node in range(count)]

    def command(self, name, *flags):
        done = subprocess.run(["rankstore", name, self.url, *flags], capture_output=True, text=True)
        return done.stdout + done.stderr

    def json(self, name, *flags):
        return json.loads(self.command(name, "--json", *flags))

    def causes(self, *flags):
        """The kind and the host of each attempt's cause."""
        causes = [attempt["cause"] for attempt in self.json("history", *flags)]
        return [cause and f"{cause['kind']} {cause['host']}" for cause in causes]

    def until_status(self, text, *flags):
        def look():
            return self.command("status", *flags)

        return eventually(lambda: text in (status := look()) and status, look)

    def finish(self, agents):
        self.stop.touch()
        return [agent.finish() for agent in agents]
