#!/usr/bin/env bash
# Run a command in a network namespace that has only the loopback device.
# Left alone, the engines contact outside hosts to learn their own address.
exec unshare --map-root-user --net bash -c 'ip link set lo up && exec "$@"' loopback "$@"
