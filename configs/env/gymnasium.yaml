id: CartPole-v1
num_envs: 4
vectorization: sync
frame_stack: 1
clip_rewards: false
kwargs: {}
wrappers: []
