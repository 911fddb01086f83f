"""An `emcli` executable for shell scripts that forks from a process with the imports done.

`python -m tests.fork_server SOCKET` is the server, and `python fork_server.py SOCKET ARGUMENTS...`
is the client. Each command gets its own process, with the client's streams and directory.
"""

import marshal
import os
import signal
import socket
import sys

MAX_REQUEST_BYTES = 1 << 20
STANDARD_STREAMS = [0, 1, 2]


def request_command(address, arguments):
    """Run emcli with `arguments` on the server at `address`, and return its exit code."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        request = marshal.dumps((arguments, os.getcwd(), dict(os.environ)))
        socket.send_fds(connection, [request], STANDARD_STREAMS)
        return connection.recv(1)[0]


def serve_commands(address):
    """Serve commands until terminated. Print a line when ready."""
    sys.modules["pyarrow"] = None  # as the command does, before pandas loads
    for name in ("pandas", "scipy.special", "rich.console", "rich.table"):
        __import__(name)
    del sys.modules["pyarrow"]
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reap handlers automatically
        print("ready", flush=True)
        while True:
            with server.accept()[0] as connection:
                if not os.fork():  # commands in a pipeline run concurrently
                    _handle_request(connection)


def _handle_request(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, descriptors, *_ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 3)
    if child := os.fork():  # the command exits without returning, so its parent reports the code
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        connection.send(bytes([exit_code % 256]))
        os._exit(0)
    for descriptor, stream in zip(descriptors, STANDARD_STREAMS, strict=True):
        os.dup2(descriptor, stream)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.argv[1:], directory, environment = marshal.loads(request)
    os.chdir(directory)
    os.environ.update(environment)
    from emcli.__main__ import main

    main()


if __name__ == "__main__":
    if __package__:
        serve_commands(sys.argv[1])
    sys.exit(request_command(sys.argv[1], sys.argv[2:]))
