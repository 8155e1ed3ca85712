"""Runs the `kirigemm` command in this process."""

import contextlib
import io
import json
from dataclasses import dataclass

from kirigemm.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def error(self, status=2):
        """The one line of a command that refused to run."""
        assert (self.status, self.stdout) == (status, "")
        (line,) = self.stderr.splitlines()
        assert line.startswith("kirigemm: error: ")
        return line


def kirigemm(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        status = main([str(argument) for argument in arguments])
    return Outcome(status, stdout.getvalue(), stderr.getvalue())
