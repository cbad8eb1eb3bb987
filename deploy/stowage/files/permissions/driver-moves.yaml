# Each node reads its orders, and answers in its own part of their status.
- apiGroups: [stowage.local]
  resources: [volumetransfers]
  verbs: [get, list, watch]
- apiGroups: [stowage.local]
  resources: [volumetransfers/status]
  verbs: [patch]
