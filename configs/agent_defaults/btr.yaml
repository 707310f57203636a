# What other keys default to with BTR. An experiment or an override comes first.
batch_size: 256
replay_ratio: 0.015625 # an update for every 64 steps
n_step: 3
gamma: 0.997
alpha: 0.2
beta: 0.0
final_beta: null
hidden: [] # of network=impala: the agent's own streams follow the convolutions
