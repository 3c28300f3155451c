"""Puts the start-up files at the top of site-packages. All else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

STARTUP_FILES = ("domainbed_csvpt.pth", "domainbed_csvpt.start")


class BuildWithStartupFiles(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel ignores build_lib: it is made of what lies in install_lib.
        install = self.get_finalized_command("install")
        target = Path(install.install_lib if self.editable_mode else self.build_lib)
        target.mkdir(parents=True, exist_ok=True)
        for name in STARTUP_FILES:
            self.copy_file(name, str(target / name))


setup(cmdclass={"build_py": BuildWithStartupFiles})
