{{- $namespace := quote .Release.Namespace }}
{{- range $part := list "node" "control" "uninstall" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuslice-{{ $part }}, namespace: {{ $namespace }}}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {name: gpuslice-{{ $part }}{{ if eq $kind "Role" }}, namespace: {{ $namespace }}{{ end }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: gpuslice-{{ $part }}}
subjects: [{kind: ServiceAccount, name: gpuslice-{{ $part }}, namespace: {{ $namespace }}}]
{{- end }}
{{- end }}
{{- range list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-{{ . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:{{ . }}"}
subjects: [{kind: ServiceAccount, name: gpuslice-control, namespace: {{ $namespace }}}]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-node}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
  # For Volcano's memory and cores.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-node, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-pools], verbs: [list, watch]}
  {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
  {{- end }}
---
# Pods, their status, nodes, bindings and events come with the scheduler's own role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-control}
rules:
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # To see whether HAMi's is there.
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [list, watch]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [gpuslice], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-control, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-pools], verbs: [list, watch]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [gpuslice-certificate], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuslice-scheduler], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-uninstall}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-uninstall, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-pools], verbs: [list, patch]}
