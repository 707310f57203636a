defaults:
  - base
  - _self_
  - env: gymnasium
  - buffer: default # these two before the agent, which may choose its sampler or its network
  - network: mlp
  - agent: dqn
  - trainer: default
  - experiment: cartpole_dqn
  - debug: null
  - override hydra/job_logging: none

# Steps are environment steps, over all environments and ranks.
seed: 0
total_steps: ${oc.select:env.total_steps,80_000}
stop_at_return: null
learning_starts: 1_000
random_steps: ${learning_starts}
batch_size: ${oc.select:agent_defaults.batch_size,64}
replay_ratio: ${oc.select:agent_defaults.replay_ratio,0.25}
final_beta: ${oc.select:agent_defaults.final_beta,1.0}
prefill: null

capture: true
compile: null
overlap: true
threads: 1
log_every: 1_000
rank_timeout: 120

resume: null
evaluate: null

eval:
  every: 10_000
  episodes: 10
  final_episodes: null
  num_envs: 10
  max_episode_steps: 30_000
  video: null

checkpoint:
  every_steps: null
  every_minutes: 15
  keep: 3

hydra:
  run:
    dir: runs/${rlbuffers.run_name:}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: runs/${rlbuffers.once:${rlbuffers.run_name:}}/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
  hydra_logging: # by default, Hydra would also show what every other library logs
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
      hydra_plugins:
        level: INFO
  help:
    app_name: rlbuffers
    header: |
      Trains an off-policy agent. Write each setting as key=value; docs/training.md explains them all.

        experiment=pong_dqn seed=3 total_steps=5e5   a tuned experiment, with changes
        agent=sac env.id=Pendulum-v1                 an agent on any Gymnasium task
        resume=RUN                                   go on with the run in that folder
        evaluate=RUN eval.video=clip.gif             play its policy
        --multirun seed=0,1,2                        several runs
        --cfg job --resolve                          show the final settings, and stop
