"""Trains an agent. `python train.py --help` lists the experiments and every setting."""

from rlbuffers.training.cli import main

if __name__ == "__main__":
    main()
