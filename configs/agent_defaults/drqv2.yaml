# What other keys default to with DrQ-v2. An experiment or an override comes first.
batch_size: 256
replay_ratio: 0.5
n_step: 3
gamma: 0.99
hidden: [] # of network=drq and impala: the agent's own layers follow the convolutions
