# What other keys default to with this kind of agent. An experiment or an override comes first.
batch_size: 256
replay_ratio: 1.0
n_step: 1
gamma: 0.99
