"""Signatures as the manual writes them: a definition without `def`, annotations or a body."""

import importlib
import inspect
import re

_MODULES = ("flash_attn", "flash_attn.distributed", "flash_attn.jax")


def parse(text):
    """The name and the signature, or None if `text` is anything else."""
    if not (name := re.match(r"(\w+)\(", text)):
        return None
    namespace = {}
    try:
        exec(f"def {text.strip()}: pass", namespace)
    except SyntaxError:
        return None
    return name[1], inspect.signature(namespace[name[1]])


def public_parameters(name, page):
    """Those of the function that `page` means by `name`, without annotations."""
    modules = map(importlib.import_module, _MODULES[::-1] if page.stem == "jax" else _MODULES)
    function = next((getattr(module, name) for module in modules if name in module.__all__), None)
    assert function is not None, f"{name} is not public"
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters]
