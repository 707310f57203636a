# Arguments of Lightning's Trainer; null leaves Lightning's default. Add others with +trainer.NAME=.
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: null
deterministic: null
benchmark: null
max_time: null
max_steps: null
enable_progress_bar: null
enable_checkpointing: null
logger: null
callbacks: null
profiler: null
detect_anomaly: null
