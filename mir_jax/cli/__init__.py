"""The `mir` command: parse the arguments, call one function, print its result."""

import atexit
import contextlib
import gc
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence

import mir_jax
from mir_jax.cli.parser import build_parser
from mir_jax.errors import InputError, describe_error, translate_descriptor_errors, translate_write_errors
from mir_jax.runtime.signals import TerminationInterrupt, unwind_on_termination

_ERROR_STATUS = 2
_SIGNAL_STATUS_OFFSET = 128
_JOB_OPTIONS = ("coordinator", "processes", "process_id")
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        arguments: The command line without the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0, 2 after an error, or 128 plus the number of the signal that stopped the command.
    """
    if arguments is None:  # The process is ours. Collecting garbage among the libraries' objects would take seconds.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    options = vars(build_parser().parse_args(arguments))
    command = options.pop("command")
    format_text = options.pop("format_result")
    format_result = json.dumps if options.pop("json", False) else format_text
    job_options = {name: options.pop(name) for name in _JOB_OPTIONS if name in options}
    try:
        with unwind_on_termination(resend=False), translate_descriptor_errors():
            with _join_job(**job_options) if job_options else contextlib.nullcontext(True) as is_primary:
                result = getattr(mir_jax, command)(**options)
            if is_primary:
                _print_result(format_result(result))
    except (InputError, OSError) as error:
        print(f"mir {command}: error: {describe_error(error)}", file=sys.stderr)
        return _ERROR_STATUS
    except TerminationInterrupt as interrupt:
        status = _SIGNAL_STATUS_OFFSET + interrupt.signal_number
        if job_options:  # At a normal exit, JAX waits five minutes for the processes that got no signal.
            os._exit(status)
        return status
    except KeyboardInterrupt:
        return _SIGNAL_STATUS_OFFSET + signal.SIGINT
    return _ERROR_STATUS if isinstance(result, dict) and result.get("problems") else 0


@contextlib.contextmanager
def _join_job(coordinator: str = "", processes: int | None = None, process_id: int | None = None) -> Iterator[bool]:
    """Join a job and yield whether this is process 0. Gloo prints to standard output, so the block redirects that."""
    saved_stdout = os.dup(_STDOUT_DESCRIPTOR)
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
    try:
        yield mir_jax.join(coordinator, processes, process_id)
    finally:
        os.dup2(saved_stdout, _STDOUT_DESCRIPTOR)
        os.close(saved_stdout)


def _print_result(text: str) -> None:
    try:
        with translate_write_errors("standard output"):
            print(text, flush=True)
    except (InputError, BrokenPipeError) as error:
        # Python would flush the text again at exit, and report the failure with status 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_DESCRIPTOR)
        if isinstance(error, InputError):  # A reader that closed its pipe, such as `head`, is not an error.
            raise
