{{- /* kubectl knows no hooks, and would run this as it installs the chart. */}}
{{- if include "gpuslice.isLive" . }}
apiVersion: batch/v1
kind: Job
metadata:
  name: gpuslice-uninstall
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuslice-uninstall}
    spec:
      serviceAccountName: gpuslice-uninstall
      restartPolicy: Never
      {{- include "gpuslice.placement" (dict "root" . "part" "control") | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "gpuslice.image" . | nindent 10 }}
          command: [gpuslice, prepare-uninstall]
          args: ["--namespace={{ .Release.Namespace }}", "--release={{ .Release.Name }} {{ .Release.Revision }}"]
          {{- include "gpuslice.unprivileged" . | nindent 10 }}
{{- end }}
