"""`python -m trainer.main --cfg=configs/dpo.py [--cfg.PATH=VALUE ...]`"""

import sys

from trainer.cli.exits import exit_status
from trainer.cli.launch import launch
from trainer.system import runtime

__all__ = ["main"]


def main(argv: list[str] | None = None) -> int:
    return exit_status(launch, sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    runtime.restart_with_huge_pages("trainer.main")
    sys.exit(main())
