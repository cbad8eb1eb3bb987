#!/usr/bin/env bash
# Writes the fixture of a released sandbox. As root, with kubectl and jq on PATH:
#
#   unshare -m ./write-sandbox.sh STOWAGE OUTPUT.tar.gz
#
# sandbox-v1.tar.gz came from a build of commit 98da4c3. Never write it again.
set -euo pipefail
stowage=$(realpath "$1") output=$(realpath "$2")
dir=$(mktemp -d /tmp/released.XXXXXX)
export KUBECONFIG=$dir/kubeconfig
trap '"$stowage" down --purge --dir "$dir"' EXIT
status() { "$stowage" status --dir "$dir" -o json | jq -r "$1"; }

"$stowage" up --dir "$dir" --example
file=$(status '.volumes[0].path')/file
seq 1 5000 >"$file"
sync "$file"
kubectl create -f - <<END
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: old}
spec: {source: {persistentVolumeClaimName: data}}
END
kubectl wait vs/old '--for=jsonpath={.status.readyToUse}=true'
seq 5001 10000 >>"$file"
sync "$file"

# A class that waits for its pod has its capacity published.
kubectl create -f - <<END
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: late}
provisioner: stowage.local
volumeBindingMode: WaitForFirstConsumer
END
until kubectl get csistoragecapacities -A -o name | grep -q .; do sleep 0.2; done

# A driver that does not answer leaves an open order in the provisioner's journal.
kill -STOP "$(status '.processes[] | select(.name == "driver") | .pid')"
kubectl create -f - <<END
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ordered}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
END
until kubectl get configmap -n kube-system stowage-orders-stowage.local -o yaml | grep -q ordered; do sleep 0.2; done
"$stowage" down --dir "$dir"

# Keys and credentials are made again at the next start.
tar --create --sparse --numeric-owner --directory "$dir" --exclude '*.tmp' sandbox.json cluster/etcd store node | gzip -9n >"$output"
