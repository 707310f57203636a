"""Trains an agent. `python train.py --help` lists the experiments and every setting."""

from rlbuffers_train import main

if __name__ == "__main__":
    main()
