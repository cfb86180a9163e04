{{- /* A value as it was typed: to YAML, `true` is a boolean, and 1000000 a number that prints as 1e+06. */ -}}
{{- define "gpuslice.text" -}}
{{- if and (kindIs "float64" .) (eq (float64 .) (floor .)) }}{{ int64 . }}{{ else if not (kindIs "invalid" .) }}{{ . }}{{ end }}
{{- end }}

{{- define "gpuslice.labels" -}}
{{- $labels := dict }}
{{- range $name, $value := . }}{{ $_ := set $labels $name (include "gpuslice.text" $value) }}{{ end }}
{{- toJson $labels }}
{{- end }}

{{- /* Takes a map or a list. Gives it as JSON, with text wherever Kubernetes compares labels or taints. */ -}}
{{- define "gpuslice.matching" -}}
{{- if kindIs "slice" . -}}
  [{{ range $index, $item := . }}{{ if $index }},{{ end }}{{ include "gpuslice.matching" $item }}{{ end }}]
{{- else if kindIs "map" . -}}
  { {{- range $index, $key := keys . | sortAlpha }}{{ if $index }},{{ end }}{{ toJson $key }}:
    {{- $value := index $ $key }}
    {{- if eq $key "matchLabels" }}{{ include "gpuslice.labels" $value }}
    {{- else if eq $key "value" }}{{ include "gpuslice.text" $value | toJson }}
    {{- else if eq $key "values" }}[{{ range $index, $one := $value }}{{ if $index }},{{ end }}{{ include "gpuslice.text" $one | toJson }}{{ end }}]
    {{- else }}{{ include "gpuslice.matching" $value }}{{ end }}
  {{- end -}} }
{{- else }}{{ toJson . }}{{ end }}
{{- end }}

{{- /* Empty under `helm template`, which has no cluster to ask. */ -}}
{{- define "gpuslice.isLive" -}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}true{{ end }}
{{- end }}

{{- /*
The cluster's version. Where nobody gives it, Helm makes up a recent vX.Y.0, and a scheduler that is newer than its
cluster does not start. An old one does. Argo CD gives only X.Y, but also lists the cluster's kinds.
*/ -}}
{{- define "gpuslice.version" -}}
{{- $version := semver .Capabilities.KubeVersion.Version }}
{{- if or $version.Patch $version.Prerelease $version.Metadata (.Capabilities.APIVersions.Has "apps/v1/Deployment") -}}
{{- /* AKS numbers its long-term releases from 100, and Kubernetes has published no such scheduler. */ -}}
v{{ $version.Major }}.{{ $version.Minor }}.{{ ternary 0 $version.Patch (ge (int $version.Patch) 100) }}
{{- else -}}
v1.25.16
{{- end }}
{{- end }}

{{- /* Takes an image's values, and the tag for when they have none. */ -}}
{{- define "gpuslice.reference" -}}
{{- /* YAML reads 1.0 as 1, 0123456 as octal and 12e34 as a power, so only a number like a date is sure. */}}
{{- if and (kindIs "float64" .tag) (or (lt .tag 1e6) (gt .tag 1e15) (ne .tag (floor .tag))) }}
  {{- fail (printf "the tag of %s was read as the number %v; put it in quotes" .repository .tag) }}
{{- end -}}
{{ .repository }}:{{ include "gpuslice.text" .tag | default .defaultTag }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "gpuslice.image" -}}
image: {{ include "gpuslice.reference" (merge (dict "defaultTag" .Chart.AppVersion) .Values.image) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "gpuslice.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  {{- /* OpenShift chooses the user itself, and refuses any other. */}}
  {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
  runAsUser: 65532
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- /* These two take the context, and the part: node or control. */ -}}
{{- define "gpuslice.podMetadata" -}}
{{- $values := get .root.Values .part -}}
labels: {{ include "gpuslice.labels" (merge (dict "app.kubernetes.io/name" (print "gpuslice-" .part)) (omit ($values.podLabels | default dict) "app.kubernetes.io/name")) }}
annotations: {{ include "gpuslice.labels" (mergeOverwrite (dict "prometheus.io/scrape" "true" "prometheus.io/port" "2112") (include "gpuslice.labels" $values.podAnnotations | fromJson)) }}
{{- end }}

{{- define "gpuslice.placement" -}}
{{- $values := get .root.Values .part -}}
imagePullSecrets: {{ toJson .root.Values.image.pullSecrets }}
nodeSelector: {{ include "gpuslice.labels" $values.nodeSelector }}
tolerations: {{ include "gpuslice.matching" $values.tolerations }}
{{- with $values.affinity }}
affinity: {{ include "gpuslice.matching" . }}
{{- end }}
{{- end }}

{{- define "gpuslice.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
timeoutSeconds: 5
clientConfig:
  service: {name: gpuslice, namespace: {{ .Release.Namespace | quote }}, path: /admit}
{{- end }}

{{- /* Takes the context and the path to a pod or template. The API server itself passes over what asks for no GPU. */ -}}
{{- define "gpuslice.workloadWebhook" -}}
{{- $values := .root.Values.webhook | default dict }}
{{- $namespaces := deepCopy ($values.namespaceSelector | default dict) }}
{{- if eq $values.failurePolicy "Fail" }}
  {{- /* Or the webhook could not start without itself. */}}
  {{- $spared := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" (uniq (list "kube-system" .root.Release.Namespace)) }}
  {{- $_ := set $namespaces "matchExpressions" (append ($namespaces.matchExpressions | default list) $spared) }}
{{- end -}}
{{ include "gpuslice.webhook" .root }}
failurePolicy: {{ $values.failurePolicy | default "Ignore" }}
{{- /* AKS fills in an empty one, and a later apply would then conflict with it. */}}
{{- with $namespaces }}
namespaceSelector: {{ include "gpuslice.matching" . }}
{{- end }}
objectSelector: {{ include "gpuslice.matching" ($values.objectSelector | default dict) }}
{{- if semverCompare ">=1.28.0" (include "gpuslice.version" .root) }}
matchConditions:
  - name: asks-for-a-gpu
    expression: >-
      (has({{ .pod }}.metadata) && has({{ .pod }}.metadata.annotations) && {{ .pod }}.metadata.annotations.exists(name,
      name in ['gpu-fraction', 'gpu-memory', 'volcano.sh/gpu-num'] || name.startsWith('gpuslice.io/') ||
      name.startsWith('nvidia.com/container.'))) ||
      ({{ .pod }}.spec.containers + (has({{ .pod }}.spec.initContainers) ? {{ .pod }}.spec.initContainers : [])).exists(c,
      has(c.resources) && [has(c.resources.limits) ? c.resources.limits : {}, has(c.resources.requests) ? c.resources.requests : {}].exists(list,
      list.exists(name, ['nvidia.com/gpu', 'nvidia.com/mig-', 'volcano.sh/gpu-', 'volcano.sh/vgpu-', 'gpuslice.io/'].exists(prefix, name.startsWith(prefix)))))
{{- end }}
{{- end }}
