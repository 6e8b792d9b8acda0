#!/usr/bin/env bash
# A one-node Slurm on 127.0.0.1, for the tests. Needs root, and Debian's slurmctld, slurmd and slurm-client.
#   tests/slurm.sh start FOLDER PORT PORT     then: export SLURM_CONF=FOLDER/slurm.conf
#   tests/slurm.sh stop FOLDER
set -euo pipefail
home=$2
export SLURM_CONF=$home/slurm.conf

if [ "$1" = stop ]; then
    scancel --partition=test || true
    for _ in $(seq 40); do [ -z "$(squeue --noheader)" ] && break; sleep 0.5; done
    kill "$(cat "$home/slurmd.pid")" "$(cat "$home/slurmctld.pid")"
    exit
fi

mkdir -p "$home/state" "$home/spool"
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$3
SlurmdPort=$4
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MaxArraySize=1
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=test Nodes=ALL Default=YES State=UP
CONF
slurmctld
slurmd
for _ in $(seq 60); do [ "$(sinfo --noheader --format=%T)" = idle ] && exit; sleep 0.5; done
echo "the node did not come up: see $home/slurmd.log" >&2
exit 1
