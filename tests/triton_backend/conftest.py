"""Makes Triton's interpreter several times faster, without changing what it computes."""

import os

import pytest


@pytest.fixture(autouse=os.environ.get("TRITON_INTERPRET") == "1")
def fast_interpreter(monkeypatch):
    from triton.runtime import interpreter

    call = interpreter.InterpretedFunction.__call__
    seen = set()

    # The interpreter patches the whole language again on every call of a device function.
    def call_patching_once(function, *args, **kwargs):
        if function in seen:
            return function.rewrite()(*args, **kwargs)
        seen.add(function)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_patching_once)
    # These checks are computed on every integer operation, but reported only when debugging.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
