seed: 0
total_steps: 80
stop_at_return: null
learning_starts: 24
random_steps: ${learning_starts}
batch_size: 8
replay_ratio: 0.5
final_beta: 1.0
prefill: null
capture: true
overlap: true
overlap_add: false
threads: 1
matmul_precision: null
logger: tensorboard
log_every: 40
rank_timeout: 120
resume: null
evaluate: null
eval:
  every: 40
  episodes: 1
  final_episodes: 1
  num_envs: 10
  max_episode_steps: 20
  epsilon: 0.0
  env:
    kwargs: {}
    wrappers: null
  video: null
actors:
  count: 0
  address: null
  sync_every: 100
  chunk_steps: 32
  chunks_ahead: 2
  max_failures: 3
  timeout: 300
checkpoint:
  every_steps: null
  every_minutes: 15
  keep: 3
env:
  id: rlbuffers.training.tasks:BitFlip-v0
  num_envs: 2
  vectorization: sync
  frame_stack: 1
  action_repeat: null
  clip_rewards: false
  life_loss: false
  kwargs:
    bits: 4
  wrappers: []
agent:
  _target_: rlbuffers.agents.DQN
  double: true
  dueling: true
  noisy: false
  atoms: 1
  v_min: -10.0
  v_max: 10.0
  learning_rate: 0.003
  decay_steps: ${total_steps}
  adam_eps: 1.0e-08
  max_grad_norm: null
  target_period: 100
  epsilon_start: 1.0
  epsilon_end: 0.1
  epsilon_steps: 10000
network:
  conv:
    _target_: rlbuffers.ops.CudnnConv2d
    _partial_: true
    workspace_limit: null
  embedding:
    _target_: rlbuffers.ops.SafeEmbedding
    _partial_: true
    on_bad_index: raise
  _target_: rlbuffers.agents.Encoder
  _partial_: true
  _convert_: all
  hidden:
  - 8
  convolutions: []
  contrast_init: false
  embedding_size: 32
  id_grids: false
  normalize: false
  precision: float32
buffer:
  _target_: rlbuffers.ReplayBuffer.for_env
  _convert_: all
  capacity: 48
  n_step: 1
  gamma: 0.9
  storage: auto
  directory: null
  store: null
  compress: false
  writer: null
  finite: null
  on_bad_step: null
  missing_final: null
  frame_stack: ${oc.select:env.frame_stack,1}
  sampler: null
  relabel:
    _target_: rlbuffers.Hindsight
    reward_fn:
      _target_: hydra.utils.get_object
      path: rlbuffers.training.tasks.goal_reached
    terminated_fn: ${.reward_fn}
    strategy: future
    ratio: 0.8
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: null
  deterministic: null
  benchmark: null
  max_time: null
  max_steps: null
  enable_progress_bar: false
  enable_checkpointing: null
  logger: null
  callbacks: null
  profiler: null
  detect_anomaly: null
choices:
  debug: null
  experiment: bitflip_dqn
  trainer: default
  buffer: default
  buffer/relabel: hindsight
  buffer/sampler: uniform
  network: mlp
  network/embedding: safe
  network/conv: cudnn
  agent: dqn
  env: gymnasium
