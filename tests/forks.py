"""Runs a module in a process of its own on the CPU, without the seconds that importing torch and JAX takes.

The process is a fork of one that has imported those and nothing of ours, and has started no back end. What concerns
importing or exiting needs `support.run_python` instead.
"""

import ctypes
import multiprocessing
import os
import runpy
import sys
import tempfile

import jax

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "torch", "jax.experimental.pallas.mosaic_gpu"])


def _child(module, arguments, environment, devices, log):
    os.environ.update(environment)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    for stream in sys.stdout, sys.stderr:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
    ctypes.CDLL(None).fflush(None)  # The plugin prints from C++.


def run_forked(module, *arguments, devices=1, **environment):
    """Returns what it printed."""
    with tempfile.NamedTemporaryFile("r") as log:
        given = module, list(map(str, arguments)), os.environ | environment, devices, log.name
        (process := _CONTEXT.Process(target=_child, args=given, daemon=True)).start()
        process.join()
        output = log.read()
    assert process.exitcode == 0, output[-6000:]
    return output
