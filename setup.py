"""Install `outboard.pth` beside the package, which pyproject.toml has no way to say.

Python runs its line at every start. So the cuda alias survives a script that sets PYTHONPATH.
"""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

LINE = (
    "import os, sys; "
    'os.environ.get("OUTBOARD_CUDA_ALIAS", "0") != "0" and not sys.flags.ignore_environment '
    'and __import__("outboard.aliasing")\n'
)


class BuildWithStartupFile(build_py):
    def run(self):
        super().run()
        install = self.get_finalized_command("install")
        folder = Path(install.install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "outboard.pth").write_text(LINE)


setup(cmdclass={"build_py": BuildWithStartupFile})
