{{- $monitor := .Values.serviceMonitor | default dict }}
{{- if $monitor.enabled }}
{{- range list "node" "control" }}
---
apiVersion: v1
kind: Service
metadata:
  name: gpuslice-{{ . }}-metrics
  namespace: {{ $.Release.Namespace | quote }}
  labels: {app.kubernetes.io/name: gpuslice-{{ . }}, app.kubernetes.io/component: metrics}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: gpuslice-{{ . }}}
  ports: [{name: metrics, port: 2112}]
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gpuslice
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpuslice.labels" $monitor.labels }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/component: metrics}
    matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [gpuslice-node, gpuslice-control]}]
  endpoints:
    - port: metrics
      interval: {{ $monitor.interval | default "30s" }}
      # A slice's namespace and pod are the tenant's, and not the agent's.
      honorLabels: true
      relabelings: [{sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}]
{{- end }}
