import runpy
import sys
from pathlib import Path
from unittest import mock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def train_py(*arguments):
    """Runs `python train.py` in this process. A failure raises `SystemExit`."""
    with mock.patch.object(sys, "argv", ["train.py", *arguments]):
        runpy.run_path(str(ROOT / "train.py"), run_name="__main__")
