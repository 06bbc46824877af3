"""Running a program that refuses root, on files that may lie where only root can reach."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from fanline.errors import FanlineError

NOBODY = 65_534


@dataclass(frozen=True)
class Identity:
    wrapper: tuple[str, ...] = ()
    """What to put before a command to run it under this identity."""
    owner: int | None = None
    """The user and group that its files must belong to, unless that is the caller."""

    def take_over(self, directory: Path) -> None:
        if self.owner is not None and directory.stat().st_uid != self.owner:
            # The directory goes last, so an interrupted run is taken up again.
            for path in (*directory.rglob("*"), directory):
                os.chown(path, self.owner, self.owner, follow_symlinks=False)


def _nobody_with(capability: str) -> Identity:
    options = (
        f"--reuid={NOBODY}",
        f"--regid={NOBODY}",
        "--clear-groups",
        f"--inh-caps=+{capability}",
        f"--ambient-caps=+{capability}",
        "--securebits=+no_setuid_fixup",  # Otherwise access(2) ignores the capability.
    )
    return Identity(("setpriv", *options), owner=NOBODY)


# The least powerful comes first. Docker's defaults allow only the last.
IDENTITIES_FOR_ROOT = (
    _nobody_with("dac_read_search"),
    Identity(("unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}"), owner=0),
    _nobody_with("dac_override"),
)


def identity_for(program: Path, directory: Path) -> Identity:
    """An identity other than root that can run `program` and reach `directory`."""
    if os.geteuid() != 0:
        return Identity()
    for identity in IDENTITIES_FOR_ROOT:
        if shutil.which(identity.wrapper[0], path=os.defpath):
            probe = subprocess.run(
                [*identity.wrapper, "test", "-x", program, "-a", "-x", directory],
                env={"PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
            if probe.returncode == 0:
                return identity
    raise FanlineError(
        f"{program.name} refuses to run as root, and neither setpriv nor unshare could give "
        f"another user a way to {directory}. Install util-linux, or run fanline as an ordinary "
        "user."
    )
