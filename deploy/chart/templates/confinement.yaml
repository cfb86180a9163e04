{{- /* A role cannot name fields, or the caller's own node. From 1.30, a policy can, and a pod's token names its node. */}}
{{- if and (ne (toString .Values.confineAccounts) "false") (semverCompare ">=1.30.0" (include "gpuslice.version" .)) }}
{{- $account := printf "system:serviceaccount:%s:gpuslice" .Release.Namespace }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-node
spec:
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, nodes, nodes/status]}
      - {operations: [CREATE, UPDATE, DELETE], apiGroups: [resource.k8s.io], apiVersions: ["*"], resources: [resourceslices]}
  matchConditions:
    - {name: is-the-agent, expression: 'request.userInfo.username == "{{ $account }}-node"'}
  variables:
    - name: node
      expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"][0].orValue("")
    - {name: kind, expression: request.resource.resource}
    - {name: before, expression: 'dyn(oldObject != null ? oldObject : object)'}
    - {name: after, expression: 'dyn(object != null ? object : oldObject)'}
    - {name: both, expression: '[variables.before, variables.after]'}
    {{- /* For each map, the keys that were added, changed or removed. */}}
    {{- range $name, $path := dict "annotations" "metadata.?annotations" "labels" "metadata.?labels" "spec" "?spec" "status" "?status" "capacity" "?status.?capacity" }}
    - name: {{ $name }}Pair
      expression: variables.both.map(one, one.{{ $path }}.orValue({}))
    - name: {{ $name }}
      expression: >-
        variables.{{ $name }}Pair[0].filter(key, !(key in variables.{{ $name }}Pair[1])) + variables.{{ $name }}Pair[1].filter(key,
        !(key in variables.{{ $name }}Pair[0]) || variables.{{ $name }}Pair[0][key] != variables.{{ $name }}Pair[1][key])
    {{- end }}
  validations:
    - message: a gpuslice agent may change only what is on its own node
      expression: >-
        variables.node != "" && variables.both.all(one,
        variables.kind == "nodes" ? one.metadata.name == variables.node : one.spec.?nodeName.orValue("") == variables.node)
    - message: a gpuslice agent may change no owner and no finalizer
      expression: >-
        variables.kind == "resourceslices" ||
        (variables.before.metadata.?ownerReferences.orValue([]) == variables.after.metadata.?ownerReferences.orValue([]) &&
        variables.before.metadata.?finalizers.orValue([]) == variables.after.metadata.?finalizers.orValue([]))
    - message: on a pod, a gpuslice agent may change only its own annotations and the deadline
      expression: >-
        variables.kind != "pods" || (variables.labels.size() == 0 && variables.spec.all(key, key == "activeDeadlineSeconds") &&
        variables.annotations.all(key, key in ["gpuslice.io/cards", "gpuslice.io/counted", "gpuslice.io/grown-blocks",
        "gpuslice.io/access-key", "volcano.sh/bind-phase", "volcano.sh/devices-to-allocate", "volcano.sh/vgpu-time"]))
    - message: on a node, a gpuslice agent may change only its own labels, annotations and resources
      expression: >-
        variables.kind != "nodes" || (variables.spec.size() == 0 &&
        variables.labels.all(key, key.matches("^nvidia[.]com/(gpu[.](product|memory|count)|cuda[.]driver-version[.][a-z]+)$")) &&
        variables.annotations.all(key, key in ["gpuslice.io/node", "node-status.volcano.sh/nvidia", "hamivgpu",
        "volcano.sh/node-vgpu-register", "volcano.sh/node-vgpu-handshake",
        "cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"]) &&
        variables.status.all(key, key == "capacity") &&
        variables.capacity.all(key, key in ["volcano.sh/vgpu-memory", "volcano.sh/vgpu-cores"]))
    - message: a gpuslice agent may change only gpuslice's own ResourceSlices
      expression: variables.kind != "resourceslices" || variables.both.all(one, one.spec.driver == "gpuslice.io")
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-control
spec:
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE, DELETE], apiGroups: [""], apiVersions: [v1], resources: [resourcequotas]}
  matchConditions:
    - {name: is-the-control-pod, expression: 'request.userInfo.username == "{{ $account }}-control"'}
  validations:
    - message: gpuslice may change only the quotas that it has made
      expression: '[dyn(object), dyn(oldObject)].all(one, one == null || "gpuslice.io/companion" in one.metadata.?labels.orValue({}))'
{{- range list "node" "control" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-{{ . }}
spec: {policyName: gpuslice-{{ . }}, validationActions: [Deny]}
{{- end }}
{{- end }}
