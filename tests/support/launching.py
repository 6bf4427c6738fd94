"""Starting ranks on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import yaml

WORKER = str(Path(__file__).parents[1] / "distributed/worker.py")
COMMAND = [sys.executable, "-m", "ding_rlhf"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(ranks=2, port=None, options=()):
    where = ["--master_addr", "127.0.0.1", "--master_port", port or free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(ranks), *where, *options]


def start(command, **options):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **options.pop("env", {})}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(process, code=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.terminate()
    assert process.returncode == code, output[-6000:]
    return output


def write(config, name="config.yaml"):
    Path(name).write_text(yaml.safe_dump(config))
    return name


def train_each(configs, folder, ranks=2):
    """One launch for all, since starting takes longer than training."""
    Path(folder, "configs.json").write_text(json.dumps(configs))
    return finish(start([*torchrun(ranks), WORKER, "configs.json"], cwd=folder))
