seed: 0
total_steps: 80
stop_at_return: null
learning_starts: 24
random_steps: 24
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
  id: CartPole-v1
  num_envs: 2
  vectorization: sync
  frame_stack: 1
  action_repeat: null
  clip_rewards: false
  life_loss: false
  kwargs: {}
  wrappers: []
agent:
  _target_: rlbuffers.agents.DQN
  double: true
  dueling: true
  noisy: true
  atoms: 5
  v_min: -10.0
  v_max: 10.0
  learning_rate: 0.003
  decay_steps: 80
  adam_eps: 1.0e-08
  max_grad_norm: null
  target_period: 100
  epsilon_start: 1.0
  epsilon_end: 0.05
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
  n_step: 5
  gamma: 0.997
  storage: auto
  directory: null
  store:
    obs: float16
  compress: false
  writer: null
  finite: null
  on_bad_step: null
  missing_final: null
  frame_stack: 1
  sampler:
    _target_: rlbuffers.Prioritized
    alpha: 0.6
    beta: 0.4
    eps: 1.0e-06
  relabel: null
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
  experiment: cartpole_dqn
  trainer: default
  buffer: default
  buffer/relabel: none
  buffer/sampler: prioritized
  network: mlp
  network/embedding: safe
  network/conv: cudnn
  agent: dqn
  env: gymnasium
