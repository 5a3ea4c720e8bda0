"""Several hosts on one machine, each with a network, a name and an /etc/hosts of its own.

They hang on a switch in a network namespace that has no way out.
"""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

# Another user becomes root in a namespace of its own.
_IS_ROOT = os.geteuid() == 0


def _hold(*command):
    """Keeps the namespaces that `command` makes, until this process ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], **pipes)
    assert holder.stdout.readline(), f"cannot make namespaces with {command}"
    return holder


def _entering(holder, *namespaces):
    user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
    return ["nsenter", "--target", str(holder.pid), *user, *namespaces]


class Host:
    def __init__(self, network, name, number):
        self.name, self.address, self.address6 = name, f"10.77.0.{number}", f"fd77::{number}"
        self._network, self._port = network, f"port{number}"
        self._holder = _hold(*network.entering, "unshare", "--net", "--uts", "--mount")
        self._namespace = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        self.entering = _entering(self._holder, "--net", "--uts", "--mount")
        self.entering.append(f"--wd={network.folder}")
        self._hosts_file = network.folder / f"hosts-{number}"
        self.know({})
        peer = f"type veth peer name eth0 netns {self._holder.pid}"
        network.shell(f"ip link add {self._port} up master switch {peer}")
        self.shell(f"""
            hostname {name}; mount --bind {self._hosts_file} /etc/hosts
            ip address add {self.address}/24 dev eth0
            ip address add {self.address6}/64 dev eth0 nodad
            ip link set lo up; ip link set eth0 up
        """)

    def know(self, addresses):
        """Replaces its /etc/hosts, with an address for each name."""
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        self._hosts_file.write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def shell(self, script):
        done = subprocess.run([*self.entering, "sh", "-ec", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def spawn(self, *command, **environment):
        return self._network.spawn(*self.entering, *command, NODE=self.name, **environment)

    def unplug(self):
        """The switch drops its packets, and tells nobody."""
        self._network.shell(f"ip link set {self._port} nomaster")

    def plug_in(self):
        self._network.shell(f"ip link set {self._port} master switch")

    def _processes(self):
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with contextlib.suppress(OSError):
                if os.readlink(link) == self._namespace:
                    yield int(link.parts[2])

    def power_off(self):
        """Ends all that was started on it, with no last packet."""
        if self._holder.returncode is not None:
            return
        self.unplug()
        # The holder goes last, so that no stranger can be given its namespace's number.
        while processes := set(self._processes()) - {self._holder.pid}:
            for pid in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._holder.communicate()


class Network:
    """Its hosts share `folder`, which is where their commands run."""

    def __init__(self, spawn, folder):
        self.spawn, self.folder, self._hosts = spawn, folder, []
        self._holder = _hold("unshare", "--net", *([] if _IS_ROOT else ["--map-root-user"]))
        self.entering = _entering(self._holder, "--net")
        self.shell("ip link add switch up type bridge")

    def shell(self, script):
        subprocess.run([*self.entering, "sh", "-ec", script], check=True)

    def add(self, name):
        """A host that knows no name but localhost."""
        self._hosts.append(Host(self, name, len(self._hosts) + 1))
        return self._hosts[-1]

    def cluster(self, *names):
        """Hosts that all know each other's names."""
        hosts = [self.add(name) for name in names]
        for host in hosts:
            host.know({other.name: other.address for other in hosts})
        return hosts

    def close(self):
        for host in self._hosts:
            host.power_off()
        self._holder.communicate()
