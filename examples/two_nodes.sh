#!/usr/bin/env bash
# Two nodes on this machine, over loopback. On a cluster, each machine runs one of the two commands,
# and MASTER_ADDR is that of node 0. Arguments are passed on as overrides.
set -euo pipefail
export MASTER_ADDR=127.0.0.1 MASTER_PORT=${MASTER_PORT:-29511} GLOO_SOCKET_IFNAME=lo

NODE_RANK=1 "${PYTHON:-python}" train.py trainer.num_nodes=2 trainer.accelerator=cpu "$@" &
NODE_RANK=0 "${PYTHON:-python}" train.py trainer.num_nodes=2 trainer.accelerator=cpu "$@"
wait $!
