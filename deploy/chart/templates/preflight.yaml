{{- /*
Pod Security lets a DaemonSet in, and then refuses its pods in silence. It refuses this pod at once, so Helm fails
and prints its name. kubectl knows no hooks, and would leave the pod behind.
*/}}
{{- if include "gpuslice.isLive" . }}
apiVersion: v1
kind: Pod
metadata:
  name: gpuslice-needs-a-namespace-with-pod-security-privileged
  namespace: {{ .Release.Namespace | quote }}
  {{- /* The agent's, which may keep out a sidecar that would never end. */}}
  labels: {{ include "gpuslice.labels" (omit (.Values.node.podLabels | default dict) "app.kubernetes.io/name") }}
  {{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
  annotations: {{ include "gpuslice.labels" (merge $hook (.Values.node.podAnnotations | default dict)) }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  hostPID: true
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  nodeSelector: {{ include "gpuslice.labels" .Values.control.nodeSelector }}
  tolerations: {{ include "gpuslice.matching" .Values.control.tolerations }}
  containers:
    - name: preflight
      {{- include "gpuslice.image" . | nindent 6 }}
      command: [gpuslice, --version]
      securityContext: {privileged: true, readOnlyRootFilesystem: true}
      resources: {{ toJson .Values.node.resources }}
{{- end }}
