apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
  {{- with (.Values.webhook | default dict).annotations }}
  annotations: {{ include "gpuslice.labels" . }}
  {{- end }}
webhooks:
  - name: pods.gpuslice.io
    rules: [{operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]
    # Another webhook may add a container after us.
    reinvocationPolicy: IfNeeded
    {{- include "gpuslice.workloadWebhook" (dict "root" . "pod" "object") | nindent 4 }}
  - name: workloads.gpuslice.io
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [deployments, replicasets, statefulsets, daemonsets]}
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs]}
    {{- include "gpuslice.workloadWebhook" (dict "root" . "pod" "object.spec.template") | nindent 4 }}
  - name: cronjobs.gpuslice.io
    rules: [{operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [cronjobs]}]
    {{- include "gpuslice.workloadWebhook" (dict "root" . "pod" "object.spec.jobTemplate.spec.template") | nindent 4 }}
  - name: pools.gpuslice.io
    rules: [{operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}]
    objectSelector: {matchLabels: {gpuslice.io/config: pools}}
    failurePolicy: Ignore
    {{- include "gpuslice.webhook" . | nindent 4 }}
  # It only warns.
  - name: quotas.gpuslice.io
    rules: [{operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [resourcequotas]}]
    failurePolicy: Ignore
    {{- include "gpuslice.webhook" . | nindent 4 }}
