"""Child processes for long tasks, which then can neither hold the replica's GIL nor crash it."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe


@contextmanager
def start_child_process(module: str, files: Iterable[bytes], *arguments: str) -> Iterator[Connection]:
    """Start `module`, which must call `run_child_process`, send it the nonempty `files`, and yield the connection.

    The child has its own process group, so that Ctrl-C reaches only the replica, which then requeues the task.
    """
    parent_end, child_end = Pipe()
    command = [sys.executable, "-P", "-m", module, str(child_end.fileno()), *arguments]
    with parent_end:
        with child_end:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=sys.stderr, pass_fds=[child_end.fileno()], process_group=0
            )
        try:
            for content in files:
                parent_end.send_bytes(content)
            parent_end.send_bytes(b"")
            yield parent_end
        except (EOFError, BrokenPipeError, ConnectionResetError):
            message = f"the child process exited with status {process.wait()}, possibly for lack of memory"
            raise ChildProcessError(message) from None
        finally:
            process.kill()
            process.wait()


def run_child_process(task: Callable[..., None]) -> None:
    """Call `task(connection, files, *arguments)`. The parent blocks until then, so `task` should import lazily."""
    os.nice(10)  # gRPC calls have priority
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        files = list(iter(connection.recv_bytes, b""))
        threading.Thread(target=_exit_with_parent, args=[connection], daemon=True).start()
        task(connection, files, *sys.argv[2:])


def _exit_with_parent(connection: Connection) -> None:
    """Exit when the parent does. It sends no more data, so `connection` is readable only at EOF, even after SIGKILL."""
    connection.poll(None)
    os._exit(1)
