"""The package works with the lowest versions that it allows, and assumes neither POSIX nor a UTF-8 locale."""

import ast
import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.toy import ROOT

POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}
POSIX_NAMES = {
    *(f"os.{name}" for name in ("fork", "getuid", "killpg", "sched_getaffinity", "setsid", "statvfs", "sysconf")),
    *(f"signal.{name}" for name in ("SIGALRM", "SIGHUP", "SIGKILL", "SIGPIPE", "SIGUSR1", "alarm", "pthread_sigmask")),
}


def versions(requirements):
    return {
        canonicalize_name(each.name): {
            Version(part.version) for part in each.specifier if part.operator in (">=", "==")
        }
        for each in map(Requirement, requirements)
        if not each.marker or each.marker.evaluate({"python_version": "3.11"})
    }


def test_the_oldest_environment_is_pinned_to_the_lower_bounds():
    bounds = versions(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    pins = versions((ROOT / "requirements/py311.txt").read_text().split())
    pins |= versions((ROOT / "requirements/oldest_hub.txt").read_text().split())
    assert {name: pins.get(name) for name in bounds} == bounds


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("module", "importers"),
    [("jax.experimental.pallas.triton", {"triton_attention.py", "triton_products.py"}), ("flax.nnx", {"nnx.py"})],
)
def test_what_a_new_jax_may_break_is_imported_only_by_the_files_that_wrap_it(module, importers):
    files = ROOT.glob("trainer/**/*.py")
    assert {file.name for file in files if any(name.startswith(module) for name in imported_by(file))} == importers


def is_unportable(node):
    match node:
        case ast.Import(names=names):
            return any(alias.name in POSIX_MODULES for alias in names)
        case ast.ImportFrom(module=module):
            return module in POSIX_MODULES
        case ast.Attribute(value=ast.Name()):
            return ast.unparse(node) in POSIX_NAMES
        case ast.Call(func=ast.Attribute(attr="strftime"), args=[ast.Constant(str(form))]):
            return "%-" in form
        case ast.Call(keywords=keywords) if any(keyword.arg == "encoding" for keyword in keywords):
            return False
        case ast.Call(func=ast.Attribute(attr="read_text" | "write_text")) | ast.Call(func=ast.Name("open"), args=[_]):
            return True
        case ast.Call(func=ast.Name("open") | ast.Attribute(attr="open"), args=[*_, ast.Constant(str(mode))]):
            return "b" not in mode
        case ast.Call(func=ast.Attribute(value=ast.Name("subprocess")), keywords=keywords):
            return any(keyword.arg == "text" for keyword in keywords)
    return False


def test_the_source_names_its_encodings_and_uses_nothing_that_only_posix_has():
    found = [
        f"{file.relative_to(ROOT)}:{node.lineno}: {ast.unparse(node)}"
        for file in sorted(ROOT.glob("trainer/**/*.py"))
        for node in ast.walk(ast.parse(file.read_bytes()))
        if is_unportable(node)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        *("import fcntl", "from resource import getrusage", "os.fork()", "signal.SIGHUP", "day.strftime('%-d')"),
        *("path.read_text()", "open(path)", "path.open('w')", "subprocess.run(words, text=True)"),
    ],
)
def test_the_search_finds(code):
    assert any(map(is_unportable, ast.walk(ast.parse(code))))


def test_a_message_survives_an_output_that_is_not_utf_8():
    code = r"from trainer.system import console; console.say('caf\xe9 \u27e6trained\u27e7')"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True)
    assert result.stdout.strip() == b"caf\xe9 \\u27e6trained\\u27e7", result.stderr
