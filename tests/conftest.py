import gc
import os
import pathlib

import jax
import pytest

import trainer  # noqa: F401  It sets XLA flags, which must happen before JAX starts.
from trainer.data.readers import hub_datasets

SHARED_DATA = pathlib.Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_finish():
    collect_garbage_rarely()


def collect_garbage_rarely():
    """Tracing makes many objects, and the collector would search the imported modules again and again."""
    gc.freeze()
    gc.set_threshold(100_000)


def unavailable(reason):
    """Skips the test for want of something that CI has."""
    pytest.skip(reason)


def _failed_if_skipped_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"No test may be skipped in CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _failed_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _failed_if_skipped_in_ci((yield))


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets beside the checkout."""
    if not SHARED_DATA.is_dir():
        unavailable(f"{SHARED_DATA} is absent")
    return SHARED_DATA


@pytest.fixture(scope="session")
def hub_model():
    """Returns a model's hub name once it is known to be reachable or cached."""
    import huggingface_hub

    def require(name):
        try:
            huggingface_hub.hf_hub_download(name, "config.json")
        except Exception as error:
            unavailable(f"{name} can't be downloaded: {error}")
        return name

    return require


@pytest.fixture
def stand_in_hub(tmp_path_factory):
    """An empty hub on loopback, with empty caches. This process and those that it starts reach no other."""
    from tests.stand_in_hub import serving

    with serving(tmp_path_factory.mktemp("hub")) as hub:
        yield hub


@pytest.fixture(autouse=True)
def no_real_data_sets(request, monkeypatch):
    """A missing path such as `data/x` reads as a name on the hub, which a test must not ask for."""
    commit_of = hub_datasets.commit_of

    def from_a_stand_in(name):
        if "stand_in_hub" not in request.fixturenames:
            pytest.fail(f"Looking up {name} needs the fixture stand_in_hub.")
        return commit_of(name)

    monkeypatch.setattr(hub_datasets, "commit_of", from_a_stand_in)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """Keeps tokens and compiled programs out of the user's cache. The programs outlast a run of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        own = tmp_path_factory.getbasetemp()
        (cache := (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache").mkdir(exist_ok=True)
        patch.setenv("TRAINER_CACHE", str(cache))
        # Many tests compile the same tiny programs, and so do the processes that they start.
        settings = {
            "jax_compilation_cache_dir": str(pytestconfig.cache.mkdir("programs")),
            "jax_compilation_cache_max_size": -1,  # With a limit, JAX lists the cache for every new entry.
            "jax_persistent_cache_min_compile_time_secs": 0,
        }
        for name, value in settings.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        yield


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("trainer.system.files.SECONDS_BEFORE_RETRIES", (0, 0, 0))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with a chat template."""
    from tests.tiny import tiny_llama

    return tiny_llama(tmp_path_factory.mktemp("tiny"))
