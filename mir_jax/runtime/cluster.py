"""Connect the processes of a job: the addresses that they listen on, and the GPUs that each one uses."""

import ctypes
import functools
import ipaddress
import json
import os
import socket
import subprocess
from collections.abc import Sequence

import jax
from jax._src import clusters, distributed
from jax._src.lib import _jax

from mir_jax.errors import InputError
from mir_jax.runtime import sharding

_EXCHANGE_TIMEOUT_MILLISECONDS = 300_000
_MAX_PORT = 65535


def connect_processes(coordinator: str, process_count: int | None, process_id: int | None) -> None:
    """Start JAX's distributed runtime. No process listens on more than one address.

    Args:
        coordinator: The HOST:PORT of process 0, or "slurm" to take all three values from Slurm.
        process_count: The number of processes in the job.
        process_id: The index of this process.
    """
    if coordinator == "slurm":
        host, port = _get_slurm_coordinator()
        process_count = clusters.SlurmCluster.get_process_count()
        process_id = clusters.SlurmCluster.get_process_id()
    else:
        host, port = _parse_coordinator(coordinator)
    if process_id is None or process_count is None or not 0 <= process_id < process_count:
        raise _make_usage_error()
    host = _select_reachable_host(host)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    if process_id == 0:
        _check_can_listen(host, port)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    try:
        jax.distributed.initialize(
            address,
            process_count,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,  # The default is every interface.
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Cannot join the job at {address}: {error}") from error
    # Gloo, which connects CPU devices, would listen on the address of this machine's name, which may be loopback.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=_find_local_address(host)
    )
    _restrict_visible_gpus(process_count, process_id)


def select_gpu_indices(visible_gpus: Sequence[Sequence[str]], process_id: int) -> range:
    """Divide GPUs equally among the processes that see the same ones, and return the indices for one process.

    Args:
        visible_gpus: For each process, the UUIDs of the GPUs that it sees.
        process_id: The index of the process in `visible_gpus`.
    """
    gpus = visible_gpus[process_id]
    local_process_ids = [index for index, other_gpus in enumerate(visible_gpus) if other_gpus == gpus]
    gpus_per_process = len(gpus) // len(local_process_ids)
    if gpus and not gpus_per_process:
        raise InputError(
            f"{len(local_process_ids)} processes run on a machine with {len(gpus)} visible GPUs. "
            "Start at most one process for each GPU."
        )
    start = local_process_ids.index(process_id) * gpus_per_process
    return range(start, start + gpus_per_process)


def _make_usage_error() -> InputError:
    return InputError("Give --coordinator HOST:PORT, --processes N and --process-id 0 to N-1, or --coordinator slurm.")


def _parse_coordinator(coordinator: str) -> tuple[str, int]:
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) <= _MAX_PORT:
        raise _make_usage_error()
    return host.strip("[]"), int(port)


def _get_slurm_coordinator() -> tuple[str, int]:
    """Return the host and port of the first node. If its name resolves only to loopback, return an address."""
    if not clusters.SlurmCluster.is_env_present():
        raise InputError("--coordinator slurm needs Slurm's environment variables. Start the command with srun.")
    address = clusters.SlurmCluster.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT"))
    host, port = _parse_coordinator(address)
    addresses = _resolve_host(host)
    if not addresses or not all(map(_is_loopback, addresses)):
        return host, port
    if os.environ["SLURM_STEP_NODELIST"] == host:  # The job has one node.
        return addresses[0], port
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    node_names = subprocess.check_output(command, text=True).split()
    return _find_local_address(node_names[-1]), port


def _select_reachable_host(host: str) -> str:
    """Return `host`, or its network address if it also resolves to loopback.

    Debian and Ubuntu resolve a machine's own name to 127.0.1.1, while other machines resolve it to a network address.
    """
    addresses = _resolve_host(host)
    if host == "localhost":
        return "127.0.0.1"
    if host in addresses or not any(map(_is_loopback, addresses)):
        return host
    for address in addresses:
        if not _is_loopback(address):
            return address
    raise InputError(
        f"The coordinator {host} resolves to {addresses[0]} on this machine, which other machines cannot reach. "
        "Give --coordinator this machine's network IP address, or 127.0.0.1 if all processes run on it."
    )


def _resolve_host(host: str) -> list[str]:
    """Return the IP addresses of `host`, or none if it has none yet: a container's name may be registered late."""
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        return []


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _find_local_address(peer_host: str) -> str:
    """Return the address of the interface that routes to `peer_host`. Connecting a UDP socket sends no packet."""
    family, kind, protocol, _, peer_address = socket.getaddrinfo(peer_host, _MAX_PORT, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind, protocol) as probe:
        probe.connect(peer_address)
        return probe.getsockname()[0]


def _check_can_listen(host: str, port: int) -> None:
    """Raise InputError unless this machine can listen on the address. JAX would crash instead."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise InputError(
            f"Process 0 cannot listen on {host}:{port}: {error.strerror}. "
            "Give --coordinator an address of the machine that runs process 0, and a free port."
        ) from error


def _list_gpu_uuids() -> list[str]:
    """Return the UUIDs of the visible NVIDIA GPUs, from the driver: asking JAX would claim them all."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    gpu_count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpu_count)):
        return []
    uuids = []
    for index in range(gpu_count.value):
        device = ctypes.c_int()
        uuid = ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid_v2(uuid, device):
            return []
        uuids.append(uuid.raw.hex())
    return uuids


def _restrict_visible_gpus(process_count: int, process_id: int) -> None:
    """Exchange the visible GPUs through the coordinator, and limit JAX to this process's part of them."""
    is_configured = sharding.expects_cpu() or bool(os.environ.get("JAX_LOCAL_DEVICE_IDS"))
    client = distributed.global_state.client
    assert client is not None
    client.key_value_set(f"mir-jax/gpus/{process_id}", json.dumps([] if is_configured else _list_gpu_uuids()))
    visible_gpus = [
        json.loads(client.blocking_key_value_get(f"mir-jax/gpus/{index}", _EXCHANGE_TIMEOUT_MILLISECONDS))
        for index in range(process_count)
    ]
    if gpu_indices := select_gpu_indices(visible_gpus, process_id):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpu_indices)))
