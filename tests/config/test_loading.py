import sys

import pytest

from trainer import config
from trainer.config import loading
from trainer.errors import ConfigError

BASE = """from trainer import config
with config.imports():
    from my_project import make

def double(x):
    return 2 * x

def get_config():
    return make(width=1, function=double)
"""
PROJECT = "def make(width: int, function=None):\n    import my_late\n    return function(width) + my_late.OFFSET\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "my_base.py").write_text(BASE)
    (tmp_path / "configs" / "my_late.py").write_text("OFFSET = 100")
    (tmp_path / "my_project.py").write_text(PROJECT)
    yield tmp_path / "configs"
    forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.startswith(("my_", loading.CONFIG_MODULE_PREFIX))]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "base",
    ["config.load('my_base')", "config.load(pathlib.Path(__file__).parent / 'my_base.py')", "my_base.get_config()"],
)
def test_config_builds_on_another(folder, monkeypatch, base):
    monkeypatch.setattr(loading, "_SHIPPED_FOLDERS", (folder / "absent", folder))
    (folder / "wide.py").write_text(
        "import pathlib\nfrom trainer import config\nwith config.imports():\n    import my_base\n"
        f"def get_config():\n    cfg = {base}\n    cfg.width = 5\n    return cfg"
    )
    assert config.build(config.load("configs/wide.py")) == 110
    assert config.build(config.load("my_base")) == 102
    with pytest.raises(ConfigError, match="Did you mean 'my_base'"):
        config.load("my_bsae")


def test_saved_config_finds_the_users_modules(folder, monkeypatch):
    path = list(sys.path)
    cfg = config.load(folder / "my_base.py")
    data, modules = config.to_json(cfg), config.user_modules(cfg)
    assert modules == {
        "my_late": str(folder / "my_late.py"),  # A constructor imports it.
        "_config_my_base": str(folder / "my_base.py"),
        "my_project": str(folder.parent / "my_project.py"),
    }
    forget_modules()
    sys.path[:] = path
    monkeypatch.chdir("/")
    assert config.build(config.from_json(data, modules)) == 102


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef get_config(:\n", r"bad\.py:2: SyntaxError"),
        ("\n\nimport no_such_module", r"bad\.py:3: ModuleNotFoundError"),
        ("def get_config():\n    1 / 0", r"bad\.py:2: ZeroDivisionError"),
        ("x = 1", r"defines no get_config"),
        ("def get_config(): pass", "returned None"),
        ("from trainer import config\nconfig.load(__file__)", r"bad\.py:2: bad\.py builds on itself"),
        (BASE.replace("make(width=1, function=double)", "make().widht"), r"bad\.py:9: .*Did you mean 'width'"),
        (BASE.replace("from my_project import make", "import json") + "json.dumpss", r"bad\.py:10: .*'dumps'"),
    ],
)
def test_mistake_in_the_file_gives_its_line(folder, source, message):
    (folder / "bad.py").write_text(source)
    with pytest.raises(ConfigError, match=message) as caught:
        config.load(folder / "bad.py")
    assert "\n" not in str(caught.value)


def test_missing_file_suggests_a_neighbour(folder):
    with pytest.raises(ConfigError, match=r"Did you mean 'configs/my_base\.py'"):
        config.load("configs/my_bas.py")
