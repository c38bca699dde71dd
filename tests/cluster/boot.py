"""Runs a command on the head of a throw-away Slurm cluster: python -m tests.cluster.boot COMMAND...

It needs root on Debian. Each host is a network namespace with its own name and address and no route out. Accounting
is off, as at the sites where a client has least to go on. The nodes n1 and n2 have two pretend GPUs each. Jobs in
`urgent` pre-empt those in `main`. The partition `cpu` has a third node, without GPUs and with a one-hour limit.
"""

import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

HOSTS = {"head": "10.77.0.1", "n1": "10.77.0.11", "n2": "10.77.0.12", "c1": "10.77.0.21"}
NODES = ("n1", "n2", "c1")
PACKAGES = {"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client", "munged": "munge", "ip": "iproute2"}


def settings(root):
    return {
        "ClusterName": "eddyline",
        "SlurmctldHost": "head",
        "SlurmUser": "root",
        "AuthInfo": f"socket={root}/munge.socket,cred_expire=5",  # a requeued job waits this long, not two minutes
        "StateSaveLocation": f"{root}/state",
        "SlurmdSpoolDir": f"{root}/spool-%n",
        "SlurmctldPidFile": f"{root}/slurmctld.pid",
        "SlurmdPidFile": f"{root}/slurmd-%n.pid",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "DefMemPerCPU": 2000,
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0,bf_interval=2",
        "MaxArraySize": 400,
        "KillWait": 10,
        "ReturnToService": 2,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "GresTypes": "gpu",
        "NodeName=n[1-2] CPUs": "12 RealMemory=24000 Gres=gpu:a100:2 Features=nvlink",
        "NodeName=c1 CPUs": "8 RealMemory=16000",
        "PartitionName=main Nodes": "n[1-2] Default=YES PriorityTier=1",
        "PartitionName=urgent Nodes": "n[1-2] PriorityTier=2 PreemptMode=OFF",
        "PartitionName=cpu Nodes": "c1 MaxTime=60",
    }


class Cluster:
    def __init__(self, root, stack):
        self.root, self.stack = root, stack
        self.spaces = {host: f"eddyline-{os.getpid()}-{host}" for host in HOSTS}

    def on(self, host, *command):
        """The command line that runs `command` as that host sees the world."""
        views = {"hosts": "/etc/hosts", "resolv.conf": "/etc/resolv.conf", "slurm": "/etc/slurm"}
        mounts = "".join(f"mount --bind {self.root}/{ours} {theirs}; " for ours, theirs in views.items())
        script = f'hostname {host}; {mounts}exec "$@"'
        return ["ip", "netns", "exec", self.spaces[host], "unshare", "--uts", "sh", "-ec", script, "sh", *command]

    def configure(self):
        files = {
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{address} {host}\n" for host, address in HOSTS.items()),
            "resolv.conf": "",
            "slurm/slurm.conf": "".join(f"{key}={value}\n" for key, value in settings(self.root).items()),
            "slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # slurmd cannot detect a version inside a namespace
            "slurm/gres.conf": f"NodeName=n[1-2] Name=gpu Type=a100 File={self.root}/gpu[0-1]\n",
            "munge.key": os.urandom(64).hex(),
        }
        for folder in ("slurm", "state", *(f"spool-{node}" for node in NODES)):
            (self.root / folder).mkdir()
        for name, text in files.items():
            (self.root / name).write_text(text)
        (self.root / "munge.key").chmod(0o600)
        for gpu in ("gpu0", "gpu1"):  # Slurm asks only that a GPU be a device file
            os.mknod(self.root / gpu, stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)

    def connect(self):
        def ip(host, line):
            subprocess.run(["ip", "-n", self.spaces[host], *line.split()], check=True)

        for host, address in HOSTS.items():
            subprocess.run(["ip", "netns", "add", self.spaces[host]], check=True)
            self.stack.callback(self.remove, self.spaces[host])
            if host == "head":
                ip(host, "link add lan type bridge")
            else:
                ip("head", f"link add to-{host} type veth peer name lan netns {self.spaces[host]}")
                ip("head", f"link set to-{host} master lan up")
            for line in ("link set lo up", f"address add {address}/24 dev lan", "link set lan up"):
                ip(host, line)

    @staticmethod
    def remove(space):
        """Everything in the namespace was started by this cluster."""
        for pid in subprocess.run(["ip", "netns", "pids", space], capture_output=True, text=True).stdout.split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        subprocess.run(["ip", "netns", "delete", space])

    def daemon(self, host, *command):
        with (self.root / f"{command[0]}-{host}.log").open("w") as log:
            subprocess.Popen(
                self.on(host, *command), stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def expect(self, text, *command):
        deadline = time.monotonic() + 60
        while text not in subprocess.run(self.on("head", *command), capture_output=True, text=True).stdout:
            if time.monotonic() > deadline:
                sys.exit("".join(log.read_text() for log in self.root.glob("*.log")) + f"no answer from {command[0]}")
            time.sleep(0.2)

    def start(self):
        self.configure()
        self.connect()
        files = [f"--{kind}-file={self.root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.daemon("head", "munged", "--foreground", "--force", f"--socket={self.root}/munge.socket", *files)
        self.expect("MUNGE:", "munge", "--no-input", f"--socket={self.root}/munge.socket")
        self.daemon("head", "slurmctld", "-D")
        self.expect("is UP", "scontrol", "ping")
        for node in NODES:
            self.daemon(node, "slurmd", "-D", "-N", node)
        self.expect("3", "sinfo", "--noheader", "--states=idle", "--format=%D")


def main():
    if os.geteuid():
        sys.exit("the test cluster needs root")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if absent := [package for program, package in PACKAGES.items() if not shutil.which(program)]:
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        install = ["apt-get", "install", "-qq", "--yes", "--no-install-recommends", *absent]
        subprocess.run(install, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        cluster = Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp"))), stack)
        cluster.start()
        sys.exit(
            subprocess.run(
                cluster.on("head", *sys.argv[1:]), env=os.environ | {"EDDYLINE_TEST_CLUSTER": "1"}
            ).returncode
        )


if __name__ == "__main__":
    main()
