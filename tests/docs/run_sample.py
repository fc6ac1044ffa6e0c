"""Runs the sample on standard input: `python -m tests.docs.run_sample PAGE LINE`."""

import contextlib
import gc
import math
import sys


@contextlib.contextmanager
def modelled_trainium(source):
    from tests.neuron.simulation import simulated

    if "flash_attn.jax" in source:
        from flash_attn.jax._backends import neuron

        neuron.PLATFORM = "cpu"
    with simulated("trn1") as launches:
        yield
    assert launches, "the sample launched no kernel"


def main(page, line):
    source, names = sys.stdin.read(), {"__name__": "__main__"}
    # The blank lines make a traceback point into the page.
    code = compile("\n" * int(line) + source, page, "exec")
    with modelled_trainium(source) if 'backend="neuron"' in source else contextlib.nullcontext():
        exec(code, names)
        if "out" in names:
            assert 0 < abs(names["out"]).max().item() < math.inf, "`out` is zero or not finite"


if __name__ == "__main__":
    gc.disable()  # a sample is mostly imports, which leave no garbage
    main(*sys.argv[1:])
    gc.freeze()  # or the exit would collect
