"""The keys of `pgweir top`: the view, the chosen application, and the confirmation of a command for it."""

import re
from dataclasses import dataclass
from typing import Final

UP: Final = ("\x1b[A", "\x1bOA")
DOWN: Final = ("\x1b[B", "\x1bOB", "\t")
COMMANDS: Final = {
    "c": ("CANCEL", "Cancel the running and queued requests of"),
    "k": ("KILL", "Disconnect every client of"),
    "p": ("PAUSE", "Hold back new transactions of"),
    "r": ("RESUME", "Resume"),
}
KEYS: Final = "q quit  s statements  up/down choose  c cancel  k kill  p pause  r resume"
_KEY: Final = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)


def split_keys(typed: bytes) -> list[str]:
    return _KEY.findall(typed.decode(errors="replace"))


@dataclass
class Controls:
    """What the user has chosen so far."""

    statements: bool = False
    chosen: str | None = None  # by name, since the rows change places
    outcome: str = ""  # of the last command
    _asked: str = ""  # the key whose command awaits a yes

    @property
    def line(self) -> str:
        if self._asked:
            return f'y/n: {COMMANDS[self._asked][1]} "{self.chosen}"?'
        return self.outcome or KEYS

    @property
    def asking(self) -> bool:
        return bool(self._asked)

    def press(self, key: str, applications: list[str]) -> str:
        """Returns the console command that has been confirmed, if any. `applications` are in the screen's order."""
        asked, self._asked, self.outcome = self._asked, "", ""
        if asked:
            name = (self.chosen or "").replace("'", "''")
            return f"{COMMANDS[asked][0]} APPLICATION '{name}'" if key.lower() == "y" else ""
        if key == "s":
            self.statements = not self.statements
        elif applications and (key in UP or key in DOWN or key in COMMANDS):
            if self.chosen not in applications:
                self.chosen = applications[0]
            elif key not in COMMANDS:
                at = applications.index(self.chosen) + (1 if key in DOWN else -1)
                self.chosen = applications[at % len(applications)]
            self._asked = key if key in COMMANDS else ""
        return ""
