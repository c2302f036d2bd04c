"""The watchdog, in a process of its own, since it ends the one that it is in."""

import subprocess
import sys

RANK = """
import sys, time
from tprank.rank import watchdog

watchdog._NAP_SECONDS, watchdog._MONITOR_FIRST_SECONDS = 0.01, 0
beats = 0
dog = watchdog.Watchdog(lambda: beats, 0.3, lambda cause: print(cause, flush=True), lambda: None)
time.sleep(0.6)
print("loaded", flush=True)
dog.armed = True
for beats in range(100):
    time.sleep(0.01)
print("stepped", flush=True)
time.sleep(60)
"""


def test_only_standing_still_is_a_stall_not_a_slow_load_or_a_step_longer_than_the_limit():
    result = subprocess.run([sys.executable, "-c", RANK], capture_output=True, text=True, timeout=50)
    loaded, stepped, cause = result.stdout.splitlines()
    assert (loaded, stepped, result.returncode) == ("loaded", "stepped", 1)
    assert cause.startswith("no progress for 0.3")
