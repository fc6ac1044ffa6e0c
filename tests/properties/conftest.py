"""Hypothesis profiles: `quick` repeats the same examples, and `long` searches for new ones."""

import os

from hypothesis import HealthCheck, settings

# A call's time depends on the machine and on what has been compiled.
_UNTIMED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow], "print_blob": True}

settings.register_profile("quick", max_examples=40, derandomize=True, database=None, **_UNTIMED)
settings.register_profile("long", max_examples=1500, derandomize=False, **_UNTIMED)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
