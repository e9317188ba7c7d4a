"""This refuses a system that pipe cannot run on."""

import os
import sys

from pipe.errors import InputError


def require_linux() -> None:
    # WSL1 says "Microsoft" where WSL2 says "microsoft-standard". It has no memfd, which the links need.
    if sys.platform != "linux" or os.uname().release.endswith("-Microsoft"):
        raise InputError(
            "pipe runs on Linux and WSL2 only. On Windows, run `wsl --install` (or, to upgrade WSL1, "
            "`wsl --set-version DISTRO 2`) and install pipe there; on macOS, use a Linux container or VM"
        )
