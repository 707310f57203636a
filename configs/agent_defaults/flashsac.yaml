# What other keys default to with FlashSAC. An experiment or an override comes first.
batch_size: 512
replay_ratio: 1.0
n_step: 1
gamma: 0.99
