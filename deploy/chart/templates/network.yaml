{{- $policy := .Values.networkPolicy | default dict }}
{{- if $policy.enabled }}
{{- range $part := list "node" "control" "uninstall" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpuslice-{{ $part }}
  namespace: {{ $.Release.Namespace | quote }}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: gpuslice-{{ $part }}}}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 2112}]
      {{- with $policy.metricsFrom }}
      from: {{ include "gpuslice.matching" (append . (dict "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "gpuslice-control")))) }}
      {{- end }}
    {{- if eq $part "control" }}
    # No selector can name the API server.
    - ports: [{port: 10250}]
    {{- end }}
  egress:
    - ports: [{{ range $policy.apiServerPorts | default (list 443 6443) }}{port: {{ int . }}}, {{ end }}{port: 2112}]
{{- end }}
{{- end }}
