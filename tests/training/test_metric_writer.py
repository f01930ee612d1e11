"""`metrics.jsonl` and the TensorBoard events."""

import struct

import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from mir_jax import InputError
from mir_jax.training.metric_writer import open_metric_writer, read_metric_records
from tests.write_faults import fail_call, limit_file_size


def write_losses(run_directory, iterations):
    with open_metric_writer(run_directory, 1, iterations[0] - 1) as write:
        for iteration in iterations:
            write(iteration, {"loss": 1 / iteration})


def read_events(path):
    """Parse a TFRecord file: each record is a length, its checksum, the data and its checksum."""
    events = []
    with path.open("rb") as file:
        while header := file.read(12):
            events.append(Event.FromString(file.read(struct.unpack("<QI", header)[0])))
            file.read(4)
    return events


def test_resuming_replaces_later_and_partial_records(tmp_path):
    write_losses(tmp_path, range(1, 5))
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 1, "itera\0\0\0')
    write_losses(tmp_path, range(3, 6))
    assert read_metric_records(tmp_path) == [{"step": 1, "iteration": i, "loss": 1 / i} for i in range(1, 6)]
    [event_path] = tmp_path.glob("tensorboard/step-1/events.out.tfevents.*.2")
    version, restart, *scalars = read_events(event_path)
    assert version.file_version == "brain.Event:2"
    assert (restart.step, restart.session_log.status) == (3, SessionLog.START)
    assert [(event.step, event.summary.value[0].tag) for event in scalars] == [(3, "loss"), (4, "loss"), (5, "loss")]
    assert scalars[1].summary.value[0].simple_value == 0.25


@pytest.mark.parametrize("iteration_count", [3, 5000])
def test_short_write_is_reported(tmp_path, iteration_count):
    with pytest.raises(InputError, match="Free some space"), limit_file_size(130):
        write_losses(tmp_path, range(1, iteration_count + 1))


@pytest.mark.parametrize("call_index", range(3))
def test_failed_sync_is_reported(tmp_path, call_index):
    with fail_call("fsync", call_index), pytest.raises(InputError, match="Input/output error"):
        write_losses(tmp_path, [1])
