{{- $pools := list }}
{{- range .Values.pools }}
  {{- $pool := deepCopy . }}
  {{- range $key := list "policy" "driverVersion" }}
    {{- if hasKey $pool $key }}{{ $_ := set $pool $key (include "gpuslice.text" (get $pool $key) | lower) }}{{ end }}
    {{- if eq (get $pool $key) "" }}{{ $_ := unset $pool $key }}{{ end }}
  {{- end }}
  {{- $_ := set $pool "name" (include "gpuslice.text" .name) }}
  {{- with .slicesPerCard }}{{ $_ := set $pool "slicesPerCard" (int .) }}{{ end }}
  {{- with .overbook }}{{ $_ := set $pool "overbook" (float64 .) }}{{ end }}
  {{- with .matchExpressions }}{{ $_ := set $pool "matchExpressions" (include "gpuslice.matching" . | fromJsonArray) }}{{ end }}
  {{- $_ := set $pool "nodeSelector" (include "gpuslice.labels" .nodeSelector | fromJson) }}
  {{- range $pools }}{{ if eq .name $pool.name }}{{ fail (printf "pool %s is listed twice; rename one" .name) }}{{ end }}{{ end }}
  {{- $pools = append $pools $pool }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-pools
  namespace: {{ .Release.Namespace | quote }}
  labels: {gpuslice.io/config: pools}
data:
  pools.json: {{ dict "pools" $pools "volcano" .Values.volcano "driverVersion" (toString .Values.driverVersion) | toJson | quote }}
