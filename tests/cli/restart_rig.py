"""A server whose executable and settings a test replaces, as an installer and an editor would."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from shared_server import Lab

ROOT = Path(__file__).parents[2]


class Site(Lab):
    def __init__(self, build_dir: Path, home: Path, on_gpu: bool) -> None:
        super().__init__(build_dir, home, on_gpu)
        self.program, self.settings = home / "outboard", home / "server-settings"
        self.program.symlink_to(self.outboard)
        self.configure()

    def configure(self, *lines: str) -> None:
        self.settings.write_text("".join(f"{line}\n" for line in lines))

    def begin(self, *arguments: object) -> None:
        client, self.outboard = self.outboard, self.program
        self.open("--settings", self.settings, *arguments)
        self.outboard = client

    def install(self, executable: Path | str) -> None:
        """A string is a shell script, in which "$REAL" is this build."""
        draft = self.program.with_suffix(".new")
        if isinstance(executable, str):
            draft.write_text(f"#!/bin/bash\nREAL={shlex.quote(str(self.outboard))}\n{executable}\n")
            draft.chmod(0o755)
        else:
            shutil.copy(executable, draft)
        draft.replace(self.program)

    def try_restart(self) -> subprocess.CompletedProcess[str]:
        return self.cli("restart", self.server.process.pid)

    def restart(self) -> str:
        done = self.try_restart()
        assert done.returncode == 0, f"{done.stderr}--- server ---\n{self.server.log.read_text()}"
        return done.stderr

    def refusal(self) -> str:
        done = self.try_restart()
        assert done.returncode == 1 and "not restarted, and serving as before: " in done.stderr, done.stderr
        return done.stderr


def build_later_release(build: Path, tree: Path, release: str, edits: dict[str, tuple[str, str]]) -> Path:
    """Compiles the files of src/ that are named, with their edits, and links the rest from this build."""
    for name, (old, new) in edits.items():
        text = (ROOT / "src" / name).read_text()
        assert old in text, f"{name} has changed"
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text.replace(old, new, 1))
    objects = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        name = entry["file"].partition("/src/")[2]
        if name in edits:
            compiler, *options, _, _, _, _ = shlex.split(entry["command"])
            objects.append(tree / f"{len(objects)}.o")
            version = ["-UOB_VERSION_STRING", f'-DOB_VERSION_STRING="{release}"']
            command = [compiler, f"-I{tree}", *options, *version, "-O0", "-g0", "-o", objects[-1], "-c", tree / name]
            subprocess.run(command, cwd=build, check=True)
    listed = subprocess.check_output(["ninja", "-C", build, "-t", "commands", "bin/outboard"], text=True)
    (command,) = [part for part in listed.splitlines()[-1].split("&&") if " -o " in part]
    compiler, *words = shlex.split(re.sub(r" -o \S+", "", command))
    # An object that comes first keeps the linker from taking its namesake out of an archive.
    subprocess.run([compiler, "-s", "-o", tree / "outboard", *objects, *words], cwd=build, check=True)
    return tree / "outboard"
