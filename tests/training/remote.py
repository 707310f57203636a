"""Environments for actors, and a cluster of two nodes: python -m tests.training.remote

It loads no Lightning, so that an actor starts quickly.
"""

import ctypes
import math
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


class Fragile(CartPoleEnv):
    """Within an actor, it notes its node, its steps and its closing in `folder`, takes its first
    step once `nodes` nodes have been noted, and does `harm` at its step `at`."""

    def __init__(self, folder, at=0, harm="", sleep=0.0, nodes=1):
        super().__init__()
        self.folder, self.at, self.harm, self.sleep, self.count = Path(folder), at, harm, sleep, 0
        self.nodes = nodes
        self.in_actor = "default_worker" in sys.argv[0]

    def step(self, action):
        self.count += self.in_actor
        time.sleep(self.sleep * self.in_actor)
        with (self.folder / "steps").open("a") as steps:
            steps.write("." * self.in_actor)
        if self.count == 1:
            import ray

            (self.folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
            (self.folder / f"process-{os.getpid()}").touch()
            self._wait_for("node-*", self.nodes)
        if self.count == self.at > 0 and self._is_first_to_ask() and self.harm == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.in_actor and self.harm == "kill" and (self.folder / "harmed").exists():
            self._wait_for("process-*", 3)  # or the run might end before the restart
        if self.harm == "hang":
            ctypes.PyDLL(None).sleep(1000)  # as a simulator's own code may, it keeps the GIL
        if self.count >= self.at and self.harm == "slow":
            time.sleep(2)
        if self.in_actor and self.harm == "raise" and (self.folder / "harmed").exists():
            raise OSError("the robot is gone")
        obs, reward, *rest = super().step(action)
        return obs, math.nan if self.harm == "reward" and self.count == self.at else reward, *rest

    def close(self):
        if self.count:
            (self.folder / f"closed-{os.getpid()}").touch()

    def _wait_for(self, pattern, count):
        while len(list(self.folder.glob(pattern))) < count:
            time.sleep(0.1)

    def _is_first_to_ask(self):
        try:
            (self.folder / "harmed").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


gym.register("Fragile-v0", Fragile, max_episode_steps=500)

if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    from rlbuffers.training.actors.cluster import on_loopback

    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - Ray's spelling
    with on_loopback():
        node = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}
        cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **node})
        cluster.add_node(**node)
        print(f"address={cluster.address}", flush=True)
        sys.stdin.read()
        cluster.shutdown()
