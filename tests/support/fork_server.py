"""Forks a test cluster's Ray workers from one process that has imported the libraries already.

A group of workers starts some ten processes, and their imports would take most of a test's time.
A node runs this file in place of Ray's `setup_worker.py`. It hands its arguments, environment and
output to the server, and stays for as long as the forked worker does. A private Ray starts its
workers as a user's does, so `test_local_ray.py` covers that.
"""

import argparse
import fcntl
import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
from importlib import import_module

ADDRESS = "RAYSFT_TEST_FORK_SERVER"
MODULES = (
    "ray.train.torch",
    "ray.data",
    "orchestrator.pool.worker_loop",
    "orchestrator.tuning.trainable",
    "trainers.worker",
    "trainers.engines.fsdp",
    "transformers.models.llama.modeling_llama",
)


def serve(path):
    """Says when it is ready, and ends when its input closes. Only a forked worker returns."""
    gc.disable()
    for module in MODULES:
        import_module(module)
    gc.freeze()
    gc.enable()
    listener = socket.create_server(path, family=socket.AF_UNIX)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(0), daemon=True).start()
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()


def become_worker(connection):
    from ray._raylet import AuthenticationTokenLoader, Config

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.argv, environment, folder = json.loads(connection.makefile().readline())
    # The kernel kills this process when the node's own is gone, even if this one is frozen.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    runpy.run_path(sys.argv[0], run_name="__main__")


def ask_for_worker():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    known, command = parser.parse_known_args()
    context = json.loads(known.context)
    assert not context.get("command_prefix"), "this runtime_env needs a node with forked=False"
    request = [command, {**os.environ, **context.get("env_vars", {})}, os.getcwd()]  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[ADDRESS])
        socket.send_fds(server, [b"+"], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        server.recv(1)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        become_worker(serve(sys.argv[2]))
    else:
        ask_for_worker()
