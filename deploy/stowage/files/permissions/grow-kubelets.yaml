# For the volumes of other drivers. The API server has no narrower right to a kubelet's statistics,
# and this one reaches all of a kubelet's API: even get alone can run commands in any pod.
- apiGroups: [""]
  resources: [nodes/proxy]
  verbs: [get]
# To find the port of an agent, in a cluster on one machine.
- apiGroups: [""]
  resources: [nodes]
  verbs: [list]
