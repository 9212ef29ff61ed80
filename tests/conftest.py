import gc

import pytest
from hypothesis import HealthCheck, given, settings, strategies

import broker.clients  # noqa: F401  # Or the first async test to need it would block its loop.
from tests.support.blocking import blocking_calls
from tests.support.redis import run_redis

# The same examples on every run and machine. A busy machine must not fail a property.
settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    max_examples=100,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")


@pytest.fixture
def redis():
    with run_redis() as server:
        yield server


@pytest.fixture(scope="session")
def _blocking_calls():
    with blocking_calls() as found:
        yield found


@pytest.fixture(autouse=True)
def blocked(_blocking_calls):
    """Fails any test in which the product blocks a loop. One that means to clears this list."""
    _blocking_calls.clear()
    yield _blocking_calls
    assert not _blocking_calls, f"blocking calls on the event loop: {sorted(set(_blocking_calls))}"


def pytest_collection_finish():
    # Hypothesis's first run asks the collector who holds its generator. Once that holder is frozen,
    # below, it would hear "nobody" and fail.
    given(strategies.none())(lambda _: None)()


def pytest_runtest_setup():
    # A full collection of all that pytest holds stops the process for half a second, in whichever
    # test it falls. Frozen objects are not scanned, so a test pauses only for what it made itself.
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--forbid-skips") and reporter.stats.get("skipped"):
        reporter.write_line("\nTests were skipped, which --forbid-skips makes a failure.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
