# The settings that a config may leave out, with the values that it then has. Runs of earlier releases
# lack some of them, so these values must stay. To give new runs another, set it in config.yaml.
init_from: null
compile: null
overlap_add: false
matmul_precision: null
logger: tensorboard
demonstrations: null
demonstration_ratio: 0.5
offline: false

eval:
  epsilon: 0.0
  record: null
  env:
    kwargs: {}
    wrappers: null

actors:
  count: 0
  address: null
  sync_every: 100
  chunk_steps: 32
  chunks_ahead: 2
  max_failures: 3
  timeout: 300

env:
  num_envs: 1
  vectorization: sync
  frame_stack: 1
  action_repeat: null
  clip_rewards: false
  life_loss: false
  kwargs: {}
  wrappers: []

# null leaves the choice to the trainer, which knows whether the environments give tensors.
buffer:
  writer: null
  finite: null
  on_bad_step: null
  missing_final: null
