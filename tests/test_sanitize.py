"""How the sanitizer command treats its processes, with a shell script in the tool's place."""

import fcntl
import os
import signal
import threading

import pytest

from tests import sanitize


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Installs a script, and returns a file that gains a line at each start and stays locked while any part runs."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sanitize, "stopping", threading.Event())

    def install(script):
        path, starts = tmp_path / "compute-sanitizer", tmp_path / "starts"
        path.write_text(f"#!/bin/sh\nulimit -c 0\nexec 9>>'{starts}'\nflock -s 9\necho >&9\n{script}\n")
        path.chmod(0o755)
        return starts

    return install


def wait_until_all_have_ended(starts):
    with starts.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)


@pytest.mark.parametrize(
    "script, attempts, code",
    [
        ("exit 0", 1, 0),
        ("exit 86", 1, 86),
        ("echo ========= COMPUTE-SANITIZER; kill -SEGV $$", sanitize.ATTEMPTS, -signal.SIGSEGV),
        ("echo ========= Invalid read; kill -SEGV $$", 1, -signal.SIGSEGV),
    ],
)
def test_only_a_crash_without_a_finding_is_repeated(tool, script, attempts, code):
    starts = tool(script)
    assert sanitize.under("memcheck", 0).returncode == code
    assert starts.read_text().count("\n") == attempts


@pytest.mark.timeout(60)
def test_a_hung_tool_is_ended_with_its_children(tool, monkeypatch):
    monkeypatch.setattr(sanitize, "PATIENCE_SECONDS", 1)
    starts = tool("sleep 90 & wait")
    assert "crashed or hung" in sanitize.under("memcheck", 0).stdout
    wait_until_all_have_ended(starts)


@pytest.mark.timeout(60)
def test_a_terminated_run_leaves_no_process_behind(tool, monkeypatch):
    monkeypatch.setattr(sanitize.torch.cuda, "is_available", lambda: True)
    starts = tool(f'case "$*" in *memcheck*.sanitize\\ 0) sleep 1; kill {os.getpid()};; esac; sleep 90 & wait')
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(KeyboardInterrupt):
            sanitize.main()
    finally:
        signal.signal(signal.SIGTERM, handler)
    wait_until_all_have_ended(starts)
