seed: 0
total_steps: 30
stop_at_return: null
learning_starts: 20
random_steps: ${learning_starts}
batch_size: 4
replay_ratio: 0.125
final_beta: 1.0
prefill: null
capture: true
overlap: true
threads: 1
matmul_precision: null
log_every: 10
rank_timeout: 120
resume: null
evaluate: null
eval:
  every: null
  episodes: 10
  final_episodes: 1
  num_envs: 1
  max_episode_steps: 5
  video: null
checkpoint:
  every_steps: null
  every_minutes: 15
  keep: 3
env:
  id: ALE/Pong-v5
  num_envs: 1
  vectorization: native
  frame_stack: 4
  clip_rewards: true
  kwargs:
    repeat_action_probability: 0.0
    num_threads: ${env.num_envs}
    stack_num: ${env.frame_stack}
    autoreset_mode: SameStep
    reward_clipping: false
  wrappers: []
agent:
  _target_: rlbuffers.agents.DQN
  double: true
  dueling: true
  noisy: false
  atoms: 1
  v_min: -10.0
  v_max: 10.0
  learning_rate: 0.0003
  decay_steps: null
  adam_eps: 1.875e-05
  max_grad_norm: null
  target_period: 500
  epsilon_start: 1.0
  epsilon_end: 0.01
  epsilon_steps: 100000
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
  hidden: []
  convolutions:
  - - 1
    - 8
    - 8
  embedding_size: 32
  id_grids: false
  precision: bfloat16
buffer:
  _target_: rlbuffers.ReplayBuffer.for_env
  _convert_: all
  capacity: 16
  n_step: 3
  gamma: 0.99
  storage: auto
  store: null
  frame_stack: ${oc.select:env.frame_stack,1}
  sampler: null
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
  experiment: pong_dqn
  trainer: default
  buffer: default
  buffer/relabel: none
  buffer/sampler: uniform
  network: nature_cnn
  network/embedding: safe
  network/conv: cudnn
  agent: dqn
  env: atari
