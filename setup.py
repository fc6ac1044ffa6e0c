"""Compiles kernels for the GPU targets, if there are any. docs/install.md has the settings."""

import json
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

# pip runs this file without putting its folder on the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_tools import audit, cmake, sass
from build_tools.errors import BuildError
from build_tools.plan import make_plan

AUDIT = os.environ.get("FLASH_ATTN_AUDIT") == "1"


class BuildPython(build_py):
    """Adds the record of this build, and clears the modules of an earlier one."""

    def run(self) -> None:
        super().run()
        package = Path("" if self.editable_mode else self.build_lib, "flash_attn")
        for vendor in {"cuda", "hip"} - plan.modules.keys():
            (package / f"_C_{vendor}{EXTENSION_SUFFIXES[0]}").unlink(missing_ok=True)
        record = plan.record()
        (package / "_build_info.json").write_text(json.dumps(record, indent=2) + "\n")
        print("flash-attn:", json.dumps(record, indent=2))


class BuildModules(build_ext):
    def build_extensions(self) -> None:
        # Not under build_temp, which an editable install discards along with every object file.
        folder = cmake.build(plan, Path("build", sys.implementation.cache_tag).resolve())
        if AUDIT and "cuda" in plan.modules:
            audit.audit(cmake.cuda_objects(folder))
        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(folder / destination.name), str(destination))


try:
    plan = make_plan()
    setup(
        ext_modules=[Extension(f"flash_attn._C_{vendor}", sources=[]) for vendor in plan.modules],
        cmdclass={"build_py": BuildPython, "build_ext": BuildModules},
        setup_requires=[*plan.requirements(), *(sass.REQUIREMENTS if AUDIT else ())],
    )
except BuildError as error:
    sys.exit(f"flash-attn: {error}")
