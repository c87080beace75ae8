"""What only a real process shows: its imports, its signals, its terminal and its network."""

import http.server
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import termios
import threading
from pathlib import Path

import pytest

OARLOCK = Path(sys.executable).with_name("oarlock")


def run(*arguments, **variables):
    environment = os.environ | variables
    return subprocess.run([OARLOCK, *arguments], capture_output=True, text=True, env=environment)


def imported_by(*arguments):
    result = run(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0, result.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.fixture
def compile_from(tmp_path):
    """Compiles owner/model from a Hub on this machine, with a cache of the test's own."""

    def compile_model(port, *options, **variables):
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}
        cache = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        options = options or ("-o", tmp_path / "model.oar")
        return run("compile", "owner/model", *options, **hub, **cache, **variables)

    return compile_model


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def assert_refused(result, message):
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 2


def test_help_imports_nothing_heavy():
    imported = imported_by("compile", "--help")
    assert "argparse" in imported
    assert not imported & {"numpy", "mlir", "torch"}


def test_text_needs_neither_torch_nor_the_compiler(bert):
    imported = imported_by("run", bert, "--text", "an oar")
    assert "tokenizers" in imported
    assert not imported & {"mlir", "torch", "transformers"}


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["row"],
        ["compile", "model"],
        ["compile", "model", "--emit", "steam"],
        ["run", "model.oar", "--threads", "0"],
    ],
    ids=" ".join,
)
def test_wrong_usage_exits_with_2(arguments):
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert "usage: oarlock" in result.stderr


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RepoNotFound", "owner/model was not found"),
        (403, "GatedRepo", "owner/model is gated"),
        (500, "", "cannot download owner/model"),
    ],
)
def test_the_hubs_refusal_is_explained(compile_from, status, code, message):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = compile_from(server.server_port)
        server.shutdown()
    assert_refused(result, message)


def test_no_network_is_explained(compile_from, closed_port):
    assert_refused(compile_from(closed_port), "Check the network")
    assert_refused(compile_from(closed_port, HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE is set")


@pytest.mark.slow
def test_a_cached_model_needs_no_network(compile_from, closed_port, bert_folder, tmp_path):
    cached, commit = tmp_path / "hub" / "models--owner--model", "a" * 40
    shutil.copytree(bert_folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    result = compile_from(closed_port, "--emit", "import")
    assert (result.returncode, result.stderr) == (0, "")
    assert 'oar.weights = "owner/model"' in result.stdout


def test_a_closed_pipe_is_quiet(bert):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([OARLOCK, "inspect", bert], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.slow
def test_ctrl_c_under_the_progress_bar_is_quiet_and_keeps_the_old_file(bert_folder, tmp_path):
    output = tmp_path / "model.oar"
    output.write_text("old")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [OARLOCK, "compile", bert_folder, "-o", output]
    shown = b""
    with subprocess.Popen(command, stderr=terminal, preexec_fn=accept_interrupts) as process:
        os.close(terminal)
        while b"exporting" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
    shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert process.returncode == 130
    assert b"% |" in shown
    assert b"Traceback" not in shown
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def accept_interrupts():
    """A shell starts its background jobs with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
