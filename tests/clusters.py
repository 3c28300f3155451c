"""Real Ray, Slurm and Flower clusters on one machine, and what happens to a run on them.

`python clusters.py SCENARIO SWEEP SCRATCH` is run by `support.play`, in network and process
namespaces of its own: nothing can be reached but loopback, and nothing outlives the scenario.
"""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from support import ROOT, read_records, wait_until


def resume(sweep, launcher, **env):
    command = [sys.executable, "-m", "domainbed_csvpt.cli", "resume", sweep, "--launcher", launcher]
    return subprocess.Popen(command, env=os.environ | env)


def ray_local(sweep, scratch):
    (sweep / "job/hold-1").touch()
    runner = resume(sweep, "ray")
    wait_until((sweep / "job/held-1").exists)
    commands = [" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])]
    assert any("raylet" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)
    (sweep / "job/hold-1").unlink()
    assert runner.wait() == 0


def ray_node_dies(sweep, scratch):
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    from ray.cluster_utils import Cluster

    from domainbed_csvpt.sweep.engines.on_ray import without_dashboard

    resources = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 10**8}
    with without_dashboard():
        cluster = Cluster(True, head_node_args=resources | {"include_dashboard": False})
    raylet = psutil.Process(cluster.add_node(**resources).all_processes["raylet"][0].process.pid)
    holds = [job / "hold-2" for job in sweep.iterdir()]
    for hold in holds:
        hold.touch()
    runner = resume(sweep, "ray", RAY_ADDRESS=cluster.address)

    def job_on_second_node():
        with suppress(psutil.Error):  # Ray's helper processes come and go
            files = [Path(f.path) for child in raylet.children(True) for f in child.open_files()]
            return next((f.parent for f in files if f.with_name("held-2").exists()), None)

    job = wait_until(job_on_second_node)
    for process in [*raylet.children(True), raylet]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    before = read_records(job)
    for hold in holds:
        hold.unlink()
    assert runner.wait() == 0
    assert read_records(job)[: len(before)] == before


def start_slurm(scratch):
    (scratch / "munge.key").write_bytes(os.urandom(64))
    (scratch / "munge.key").chmod(0o600)
    files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
    options = [f"--{option}={scratch}/munge.{name}" for option, name in files.items()]
    subprocess.Popen(["munged", "--foreground", "--force", *options])
    wait_until((scratch / "munge.sock").exists)
    host = socket.gethostname().split(".")[0]
    (scratch / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={scratch}/munge.sock,cred_expire=5
StateSaveLocation={scratch}/state
SlurmdSpoolDir={scratch}/spool
SlurmctldPidFile={scratch}/slurmctld.pid
SlurmdPidFile={scratch}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
""")
    os.environ["SLURM_CONF"] = str(scratch / "slurm.conf")
    for daemon in ("slurmctld", "slurmd"):
        subprocess.Popen([daemon, "-D"])
    wait_until(lambda: "idle" in slurm("sinfo"), 60)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def slurm_preempts(sweep, scratch):
    start_slurm(scratch)
    job = sweep / "CSVPT"
    (job / "hold-2").touch()
    (job / "hold-4").touch()
    runner = resume(sweep, "slurm", CSVPT_SLURM='{"partition": "low", "time": "0:30:00"}')
    wait_until((job / "held-2").exists)
    assert "_" in slurm("squeue", "--noheader", "--format=%i")  # a job array
    subprocess.run(["srun", "--partition=high", "--cpus-per-task=2", "true"], check=True)
    before = read_records(job)
    (job / "hold-2").unlink()
    # Then the signal that announces a job's time limit.
    wait_until((job / "held-4").exists)
    slurm("scancel", "--signal=USR2", "1_0")
    wait_until(
        lambda: any("Calling checkpoint" in f.read_text() for f in sweep.glob(".slurm/*.out"))
    )
    (job / "hold-4").unlink()
    assert runner.wait() == 0
    assert read_records(job)[: len(before)] == before
    assert (job / "out.txt").read_text().count('{"args"') == 3  # it was started three times


def ray_runs(sweep, scratch):
    assert resume(sweep, "ray").wait() == 0


def slurm_runs(sweep, scratch):
    start_slurm(scratch)
    assert resume(sweep, "slurm").wait() == 0


def slurm_cancels(sweep, scratch):
    start_slurm(scratch)
    runner = resume(sweep, "slurm", CSVPT_SLURM='{"additional_parameters": {"begin": "now+1hour"}}')
    wait_until(lambda: "csvpt" in slurm("squeue"))
    slurm("scancel", "--name=csvpt")
    assert runner.wait() == 1


def flower(folder, scratch):
    """As docs/federated.md has it, with TLS and client keys. `folder` has the server's file."""
    os.environ["FLWR_HOME"] = str(scratch)
    os.chdir(scratch)
    csvpt = [sys.executable, "-m", "domainbed_csvpt.cli", "flower"]
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout server.key -out server.pem"
    request += " -days 1 -subj /CN=server -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(request.split(), check=True)
    (scratch / "config.toml").write_text(f"""
[superlink.ours]
address = "127.0.0.1:8000"
root-certificates = "{scratch}/server.pem"
""")
    tls = "--ssl-certfile server.pem --ssl-keyfile server.key --ssl-ca-certfile server.pem"
    subprocess.Popen([*csvpt, "server", *tls.split(), "--enable-supernode-auth"])
    wait_until(lambda: any(c.status == "LISTEN" for c in psutil.net_connections()), 120)
    for port, site in enumerate(sorted((folder / "sites").iterdir()), 9094):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ecdsa", "-b", "384", "-N", "", "-f", site.name], check=True
        )
        subprocess.run([*csvpt, "supernode", "register", f"{site.name}.pub", "ours"], check=True)
        options = f"--superlink 127.0.0.1:8000 --root-certificates server.pem --port {port}".split()
        options += ["--auth-supernode-private-key", site.name, "--node-config", f'data="{site}"']
        subprocess.Popen([*csvpt, "client", *options])
    config = f'file="{folder}/federation.toml"'
    subprocess.run(
        [*csvpt, "run", ROOT / "flower-app", "ours", "--run-config", config, "--stream"],
        check=True,
        stdout=sys.stderr,
    )


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # glibc resolves no IPv4 name at all while 127.0.0.1 is the only address.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
