import copy
import json
import sys

import pytest
from ml_collections import ConfigDict

from tests.config import toys as real
from trainer import config
from trainer.errors import ConfigError

with config.imports():
    from tests.config import toys


def test_block_records_its_own_names_and_nothing_else():
    names = {}
    exec(
        "import json, os\nfrom trainer import config\n"
        "with config.imports():\n"
        "    import json\n    import os.path as p\n    from math import pi, sqrt as root\n    import email\n",
        names,
    )
    assert repr(names["json"].dumps(1)) == "json.dumps(obj=1)"
    assert config.build(names["root"](9)) == 3
    assert config.build(names["p"].basename("a/b")) == "b"
    assert isinstance(names["email"].mime.text.MIMEText("x"), config.Node)
    assert names["pi"] == pytest.approx(3.14159, abs=1e-5)
    assert names["os"] is sys.modules["os"]
    assert json.dumps(1) == "1"


def test_block_works_in_a_function_and_its_closures():
    with config.imports():
        from tests.config.toys import Format, clip

    assert isinstance(clip(1.0), ConfigDict)
    assert isinstance((lambda: Format())(), config.Node)


def test_star_import_is_refused():
    with pytest.raises(ConfigError, match="Name what you import"):
        exec("with config.imports():\n    from math import *", {"config": config})


def test_positional_arguments_are_bound():
    cfg = toys.chain(1, 2, 3, 4)
    assert (cfg.first, cfg.second, cfg[1]) == (1, 2, 4)
    assert config.build(cfg) == (1, 2, 3, 4)
    del cfg["second"]
    assert config.build(cfg) == (1, "default", 3, 4)
    with pytest.raises(ConfigError, match="takes 1 positional"):
        toys.clip(1, 2)
    with pytest.raises(ConfigError, match="two values for 'max_norm'"):
        toys.clip(1, max_norm=2)


def test_uncalled_name_is_the_object_itself():
    model = config.build(toys.Model(width=1, color=toys.Color.BLUE, anything=[toys.clip]))
    assert model.color is real.Color.BLUE
    assert model.anything == [real.clip]


def test_defaults_can_be_edited_without_changing_the_class():
    cfg = toys.Run(train_ds=toys.Data())
    cfg.train_ds.format.delimiter = ";"
    cfg.limits["high"] = cfg.limits.low + cfg.seed
    cfg.schedules.rate = toys.ramp(1.0)
    cfg.schedules.rate.steps = 2
    run = config.build(cfg)
    assert run.train_ds.format == real.Format(delimiter=";", header=False)
    assert type(run.limits) is dict and run.limits == {"low": 1, "high": 8}
    assert run.schedules["rate"](1) == 0.5
    assert real.Data().format.delimiter == ","


def test_assignment_never_casts():
    cfg = toys.Model(width=1, anything=1.5, values=2.0)
    for value in (2, (1,), [1], None, "text"):
        cfg.anything = value
        assert type(config.build(cfg).anything) is type(value)
    assert cfg.values == 2.0


def test_real_dataclass_may_hold_references():
    cfg = toys.Run()
    cfg.model = real.Model(width=cfg.ref.seed)
    assert config.build(cfg).model.width == 7


def test_deep_copy_has_its_own_references():
    cfg = real.example()
    twin = config.override(copy.deepcopy(cfg), ["train_ds.batch_size=5"])
    assert (config.build(twin).eval_ds.batch_size, config.build(cfg).eval_ds.batch_size) == (10, 8)


def test_recorded_class_can_be_subclassed():
    class Tabs(toys.Format):
        pass

    assert issubclass(Tabs, real.Format)


def test_function_that_would_run_on_recorders_is_refused():
    with pytest.raises(ConfigError, match=r"schedules\.rate: <lambda> uses toys"):
        config.check(toys.Run(schedules={"rate": lambda step: toys.clip(step)}))
