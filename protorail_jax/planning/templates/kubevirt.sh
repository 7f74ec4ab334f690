# KubeVirt 1.6 or later, for addedNodeSelector. A VM is namespace/name, and a host is a node.
# A stopped VM is on no node, so it is passed over.
locate() {
  [[ $vm =~ (^|/)([a-z0-9][a-z0-9-]*)/([a-z0-9][a-z0-9.-]*)$ ]] || fail "it is not namespace/name"
  namespace=${BASH_REMATCH[2]} name=${BASH_REMATCH[3]}
  host=$(kube get vmi "$name" --ignore-not-found -o 'jsonpath={.status.nodeName}') || fail "it cannot be read"
  if [[ -z $host ]]; then
    kube get vm "$name" >/dev/null || fail "it was not found"
    host=$to
  fi
}

kube() { kubectl "--namespace=$namespace" "$@"; }

ended() {
  phase=$(kube get "$migration" -o 'jsonpath={.status.phase}') || fail "its migration cannot be read"
  [[ $phase != Failed ]] || fail "the migration failed; see $migration"
  [[ $phase == Succeeded ]]
}

migrate() {
  to=$(tr '[:upper:]' '[:lower:]' <<<"$to")
  [[ $to =~ ^[a-z0-9][a-z0-9.-]*$ ]] || fail "$to is not the name of a node"
  label=$(kubectl get node "$to" -o 'jsonpath={.metadata.labels.kubernetes\.io/hostname}') || fail "$to was not found"
  migration=$(printf '{"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstanceMigration",
    "metadata": {"generateName": "protorail-"},
    "spec": {"vmiName": "%s", "addedNodeSelector": {"kubernetes.io/hostname": "%s"}}}' "$name" "$label" |
    kube create --validate=strict -o name -f -) || fail "the migration was refused"
  await ended
}

residents() {
  kubectl get vmi --all-namespaces -o \
    "jsonpath={range .items[*]}{.status.nodeName} {.metadata.namespace}/{.metadata.name}{'\n'}{end}" |
    while read -r node name; do
      if [[ $name ]] && same "$node" "$1"; then printf '%s\n' "$name"; fi
    done
}
