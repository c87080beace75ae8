#!/bin/bash
# Runs an mpiexec command over two hosts that share only a network link, and then prints the
# statistics of that link. The caller gives it user, mount and network namespaces of its own.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# As mpiexec's remote shell: options, a host, and the words of a command.
if [[ ${TWO_HOSTS_ARE_UP:-} ]]; then
  while [[ $1 == -* ]]; do shift; done
  shift
  exec ip netns exec far unshare --ipc --uts --mount \
    bash -c "hostname far; mount -t tmpfs tmpfs /dev/shm; $*"
fi

mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
# MPI finds the network devices here.
mount -t sysfs sysfs /sys
ip netns add far
ip link add link0 type veth peer name link0 netns far
for command in "address add 10.200.0.1/24 dev link0" "link set link0 up" "link set lo up"; do
  ip $command
  ip -netns far ${command/0.1/0.2}
done
# The link counts as running only a moment later.
for _ in {1..200}; do
  [[ $(ip link show link0) == *"state UP"* && $(ip -netns far link show link0) == *"state UP"* ]] &&
    break
  sleep 0.05
done

TWO_HOSTS_ARE_UP=1 UCX_TLS=tcp,self FI_PROVIDER=tcp \
  "$1" -launcher ssh -launcher-exec "$0" -iface link0 -hosts 10.200.0.1,10.200.0.2 "${@:2}"
ip -json -statistics link show link0
