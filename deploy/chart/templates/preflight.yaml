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
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  hostPID: true
  {{- include "gpuslice.placement" (dict "root" . "part" "control") | nindent 2 }}
  containers:
    - name: preflight
      {{- include "gpuslice.image" . | nindent 6 }}
      command: [gpuslice, --version]
      securityContext: {privileged: true, readOnlyRootFilesystem: true}
      resources: {{ toJson .Values.node.resources }}
{{- end }}
