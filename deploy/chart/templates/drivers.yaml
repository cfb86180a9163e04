{{- if .Values.gpuOperator.enabled }}
{{- $poolLabels := dict "gke" "cloud.google.com/gke-nodepool" "cce" "cce.cloud.com/cce-nodepool" "eks" "eks.amazonaws.com/nodegroup" "aks" "kubernetes.azure.com/agentpool" "oke" "oke.oraclecloud.com/pool.name" }}
{{- range $pool := .Values.pools }}
{{- with $pool.driverVersion | default $.Values.driverVersion }}
{{- if or $pool.matchExpressions (not (or $pool.nodeSelector $.Values.gpuOperator.cloud)) }}
  {{- fail (printf "pool %s: the GPU Operator needs plain labels; give it only a nodeSelector, or set gpuOperator.cloud" $pool.name) }}
{{- end }}
{{- if not (contains "." (toString .)) }}
  {{- fail (printf "pool %s: the GPU Operator needs a full driverVersion, such as 570.86.15" $pool.name) }}
{{- end }}
---
apiVersion: nvidia.com/v1alpha1
kind: NVIDIADriver
metadata:
  name: gpuslice-{{ include "gpuslice.text" $pool.name | lower | replace "_" "-" }}
spec:
  driverType: gpu
  repository: {{ $.Values.gpuOperator.repository | quote }}
  image: {{ $.Values.gpuOperator.image | quote }}
  version: {{ quote . }}
  nodeSelector: {{ include "gpuslice.labels" ($pool.nodeSelector | default (dict (get $poolLabels $.Values.gpuOperator.cloud) $pool.name)) }}
{{- end }}
{{- end }}
{{- end }}
