"""Hosts in network namespaces on one switch. None has a route out."""

import secrets
import subprocess


class Host:
    """A network namespace, which ends with its last process."""

    def __init__(self, address):
        self.address = address
        hold = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen(hold, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._holder.stdout.readline(), "cannot make a network namespace"
        self.pid = self._holder.pid
        # Not `ip netns exec`, which would hide the cgroups from a node.
        self.launcher = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *commands):
        ip(*commands, launcher=self.launcher)

    def close(self):
        self._holder.communicate()


def ip(*commands, launcher=()):
    subprocess.run([*launcher, "ip", "-batch", "-"], input="\n".join(commands).encode(), check=True)


class Switch:
    """A bridge in a host of its own, `hub`. This machine has a port on it too."""

    def __init__(self):
        # A range that is set aside for tests of networks.
        self._network = f"198.{18 + secrets.randbelow(2)}.{secrets.randbelow(256)}"
        self.hub = Host(f"{self._network}.1")
        self._hosts = [self.hub]
        # Otherwise a bridge takes a new port's address, and hosts miss the hub until ARP times out.
        self.hub.ip("link add switch address 02:00:00:00:00:01 type bridge", "link set switch up")
        self.hub.ip(f"address add {self.hub.address}/24 dev switch")
        self._plug(ip, f"ortet{self.hub.pid}", "machine", f"{self._network}.2")

    def _plug(self, run_ip, device, port, address):
        run_ip(
            f"link add {device} type veth peer name {port} netns {self.hub.pid}",
            f"address add {address}/24 dev {device}",
            f"link set {device} up",
        )
        self.hub.ip(f"link set {port} master switch up")

    def add_host(self):
        host = Host(f"{self._network}.{10 + len(self._hosts)}")
        self._hosts.append(host)
        self._plug(host.ip, "eth0", f"port{host.pid}", host.address)
        return host

    def connect(self, host, connected):
        """While it is not connected, its packets vanish without an error."""
        self.hub.ip(f"link set port{host.pid} {'master switch' if connected else 'nomaster'}")

    def close(self):
        for host in self._hosts:
            host.close()
