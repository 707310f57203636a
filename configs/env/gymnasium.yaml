id: CartPole-v1
num_envs: 4
