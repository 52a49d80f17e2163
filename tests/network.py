"""Nodes in network namespaces of the tests' own, so that ranks can look at any port they like."""

import contextlib
import os
import shutil
import subprocess

import rig


class Node:
    def __init__(self, holder):
        self.pid = holder.pid
        self.enter = [
            "nsenter",
            f"--target={holder.pid}",
            "--net",
            "--uts",
            "--mount",
            f"--wd={os.getcwd()}",
        ]

    def shell(self, lines):
        subprocess.run([*self.enter, "sh", "-ec", lines], check=True)

    def run(self, *command, **variables):
        return rig.run([*self.enter, *command], **variables)

    def start(self, *command, **variables):
        command, pipes = [*self.enter, *map(str, command)], dict.fromkeys(("stdout", "stderr"), -1)
        return subprocess.Popen(command, env=rig.environment(**variables), text=True, **pipes)


def needs(*programs):
    for program in programs:
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
            rig.lacking(program)


@contextlib.contextmanager
def node(name, folder, has_own_name_on_loopback=True):
    """Its own name leads to loopback, as on Debian."""
    needs("ip", "nsenter", "unshare")
    if subprocess.run(
        ["unshare", "--net", "--uts", "--mount", "true"], capture_output=True
    ).returncode:
        rig.lacking("the right to make namespaces")
    hosts = folder / f"{name}.hosts"
    own = f"127.0.1.1 {name}\n" * has_own_name_on_loopback
    hosts.write_text(f"127.0.0.1 localhost\n{own}192.0.2.1 alpha\n192.0.2.2 beta\n")
    setup = f"hostname {name}; mount --bind {hosts} /etc/hosts; ip link set lo up; echo; exec cat"
    with subprocess.Popen(
        ["unshare", "--net", "--uts", "--mount", "sh", "-ec", setup], stdin=-1, stdout=-1
    ) as holder:
        assert holder.stdout.readline()
        yield Node(holder)


@contextlib.contextmanager
def two_nodes(folder):
    """eth0 of alpha is joined to ib0 of beta. The dead0 of each leads nowhere."""
    with node("alpha", folder) as alpha, node("beta", folder) as beta:
        for number, each in enumerate((alpha, beta), 1):
            each.shell(
                "ip link add dead0 type veth peer name stub; ip link set stub up; ip link set "
                "dead0 up;"
                f"ip addr add 198.51.100.{number}/24 dev dead0"
            )
        alpha.shell(f"ip link add eth0 type veth peer name ib0 netns {beta.pid}")
        alpha.shell("ip addr add 192.0.2.1/24 dev eth0; ip link set eth0 up")
        beta.shell("ip addr add 192.0.2.2/24 dev ib0; ip link set ib0 up")
        yield alpha, beta


@contextlib.contextmanager
def behind_a_login_host(folder):
    """Yield a laptop, the one host that it reaches, at 203.0.113.1, and that host's two nodes."""
    with contextlib.ExitStack() as stack:
        laptop, login = (stack.enter_context(node(name, folder)) for name in ("laptop", "solo"))
        nodes = [stack.enter_context(node(name, folder, False)) for name in ("alpha", "beta")]
        login.shell(
            "ip link add inside type bridge; ip addr add 192.0.2.9/24 dev inside; "
            f"ip link add outside type veth peer name eth0 netns {laptop.pid}; "
            "ip addr add 203.0.113.1/24 dev outside; ip link set inside up; ip link set outside up"
        )
        laptop.shell("ip addr add 203.0.113.2/24 dev eth0; ip link set eth0 up")
        for number, each in enumerate(nodes, 1):
            login.shell(
                f"ip link add to{number} type veth peer name eth0 netns {each.pid}; "
                f"ip link set to{number} master inside up"
            )
            each.shell(f"ip addr add 192.0.2.{number}/24 dev eth0; ip link set eth0 up")
        yield laptop, login, nodes
