"""As a plugin (`-p tests.support.skips`), this fails each test that is skipped without one of two excuses.

A missing oracle or tool is no excuse, since CI could have installed it.
"""

import pytest

MACHINE = "this machine cannot run it: "  # for want of a GPU, a kind of disk, or the kernel's permission
SLOW = "slow, so it runs only on request: "


def skip_on_this_machine(reason):
    pytest.skip(MACHINE + reason)


def _fail_unless_excused(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith((MACHINE, SLOW)):
            report.outcome, report.longrepr = "failed", f"This test may not be skipped: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_unless_excused((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_unless_excused((yield))
