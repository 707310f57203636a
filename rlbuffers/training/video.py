"""Records an episode as a clip."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rlbuffers.envs.rollout import Rollout
from rlbuffers.training.config.envs import make_envs
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import UsageError

_MAX_FRAMES = 2000


class Camera:
    """Has one environment, and takes a frame of it at each call. `close` writes the file."""

    def __init__(self, config: RunConfig) -> None:
        self._path = Path(config.eval.video or "").expanduser()
        if self._path.suffix not in (".gif", ".webp"):
            raise UsageError(f"eval.video must end in .gif or .webp, but is {self._path}.")
        # ALE's vector form cannot render, so there the clip shows what the agent sees.
        self._renders = "ALE/" not in config.env.id or config.env.vectorization != "native"
        options: dict[str, Any] = {"render_mode": "rgb_array"} if self._renders else {}
        self.envs = make_envs(config.env, 1, config.eval.env, **options)
        self._frames: list[Image.Image] = []
        if self._renders:
            try:
                self.envs.reset(seed=0)
                self.envs.render()
            except Exception as error:
                raise UsageError(
                    f'{config.env.id} cannot render ({error}). Install the extra "video": '
                    f'pip install ".[video]". For MuJoCo without a screen, set MUJOCO_GL=egl.'
                ) from None

    def __call__(self, rollout: Rollout) -> None:
        if len(self._frames) < _MAX_FRAMES:
            frame: Any = self.envs.render() if self._renders else rollout.obs[:, -1]
            self._frames.append(Image.fromarray(np.array(frame[0])))

    def close(self) -> None:
        fps = self.envs.metadata.get("render_fps") or 15
        self.envs.close()
        if self._frames:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            first, *rest = self._frames
            first.save(self._path, save_all=True, append_images=rest, duration=1000 / fps, loop=0)
