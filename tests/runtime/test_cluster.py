"""Addresses and GPUs of a job, with name resolution, Slurm, the CUDA driver and JAX's runtime mocked."""

import json
import socket
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from mir_jax import InputError
from mir_jax.runtime import cluster

NETWORK_ADDRESS = "192.0.2.10"  # Reserved for documentation. No test opens a socket to it.


@pytest.fixture
def connect(monkeypatch):
    """Return a function that calls `connect_processes` with the given DNS table, and returns what JAX was told."""

    def connect(coordinator, addresses_by_name, process_count=2, process_id=0, visible_gpus=([], [])):
        store = {f"mir-jax/gpus/{index}": json.dumps(gpus) for index, gpus in enumerate(visible_gpus)}
        client = SimpleNamespace(key_value_set=store.__setitem__, blocking_key_value_get=lambda key, _: store[key])
        jax_mock = mock.Mock(spec=jax)
        monkeypatch.setattr(cluster, "jax", jax_mock)
        monkeypatch.setattr(cluster, "_jax", mock.Mock())
        monkeypatch.setattr(cluster, "distributed", SimpleNamespace(global_state=SimpleNamespace(client=client)))
        monkeypatch.setattr(cluster, "_resolve_host", lambda host: addresses_by_name.get(host, [host]))
        monkeypatch.setattr(cluster, "_find_local_address", lambda _: NETWORK_ADDRESS)
        monkeypatch.setattr(cluster, "_check_can_listen", lambda *_: None)
        monkeypatch.setattr(cluster, "_list_gpu_uuids", lambda: visible_gpus[process_id])
        monkeypatch.setattr(cluster.sharding, "expects_cpu", lambda: False)
        cluster.connect_processes(coordinator, process_count, process_id)
        call = jax_mock.distributed.initialize.call_args
        assert call.kwargs["coordinator_bind_address"] == call.args[0]
        config = dict(update.args for update in jax_mock.config.update.call_args_list)
        return SimpleNamespace(address=call.args[0], gpus=config.get("jax_cuda_visible_devices"))

    return connect


@pytest.mark.parametrize(
    ("coordinator", "addresses", "expected"),
    [
        ("127.0.0.1:5000", [], "127.0.0.1:5000"),
        ("localhost:5000", [], "127.0.0.1:5000"),
        ("[::1]:5000", [], "[::1]:5000"),
        ("node1:5000", [NETWORK_ADDRESS], "node1:5000"),
        ("node1:5000", ["127.0.1.1", NETWORK_ADDRESS], f"{NETWORK_ADDRESS}:5000"),
    ],
)
def test_coordinator_binds_one_reachable_address(connect, coordinator, addresses, expected):
    assert connect(coordinator, {"node1": addresses}).address == expected


def test_name_of_loopback_address_is_rejected(connect):
    with pytest.raises(InputError, match=r"node1 resolves to 127\.0\.1\.1.*network IP address"):
        connect("node1:5000", {"node1": ["127.0.1.1"]})


@pytest.mark.parametrize(
    ("node_list", "address", "expected_host"),
    [
        ("node[1-2]", NETWORK_ADDRESS, "node1"),
        ("node[1-2]", "127.0.1.1", NETWORK_ADDRESS),
        ("node1", "127.0.1.1", "127.0.1.1"),
    ],
)
def test_slurm_coordinator_is_reachable_from_every_node(connect, monkeypatch, node_list, address, expected_host):
    variables = {"JOB_ID": "1", "STEP_NODELIST": node_list, "NTASKS": "2", "PROCID": "0", "LOCALID": "0"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("JAX_COORDINATOR_PORT", "5000")
    monkeypatch.setattr(cluster.subprocess, "check_output", lambda *_, **__: "node1\nnode2\n")
    assert connect("slurm", {"node1": [address]}).address == f"{expected_host}:5000"


def test_slurm_requires_srun(connect, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(InputError, match="srun"):
        connect("slurm", {})


@pytest.mark.parametrize("coordinator", ["node1", ":5000", "node1:0", "node1:70000"])
def test_malformed_coordinator_is_rejected(connect, coordinator):
    with pytest.raises(InputError, match="HOST:PORT"):
        connect(coordinator, {})


def test_occupied_port_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(InputError, match="already in use"):
        cluster.connect_processes(f"127.0.0.1:{server.getsockname()[1]}", 2, 0)


@pytest.mark.parametrize(
    ("visible_gpus", "expected"),
    [
        (["abcd", "abcd", "efgh", "efgh"], ["0,1", "2,3", "0,1", "2,3"]),
        (["ab", "cd", "ab", "cd"], ["0", "0", "1", "1"]),
        (["abcd", "efgh"], ["0,1,2,3", "0,1,2,3"]),
        (["a", "b"], ["0", "0"]),
        (["", ""], [None, None]),
    ],
)
def test_processes_get_disjoint_gpus(connect, visible_gpus, expected):
    uuids = [list(letters) for letters in visible_gpus]
    actual = [connect("127.0.0.1:5000", {}, len(uuids), index, uuids).gpus for index in range(len(uuids))]
    assert actual == expected


def test_more_processes_than_gpus_are_rejected(connect):
    with pytest.raises(InputError, match="3 processes run on a machine with 2 visible GPUs"):
        connect("127.0.0.1:5000", {}, 3, 0, [["a", "b"]] * 3)
